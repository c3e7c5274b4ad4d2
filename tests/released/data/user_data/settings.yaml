name1: Zoë
name2: Helper
max_new_tokens: 64
theme: light
stopping_strings: [FIN]
