halfbyte: 1
name: Top three
top_k: 3
