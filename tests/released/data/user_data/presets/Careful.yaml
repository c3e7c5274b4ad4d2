halfbyte: 1
name: Careful
repetition_penalty: 1.15
repetition_penalty_range: 1024
temperature: 0.3
top_p: 0.8
