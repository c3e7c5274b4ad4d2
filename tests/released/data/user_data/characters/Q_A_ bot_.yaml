halfbyte: 1
name: 'Q/A: bot?'
greeting: Спроси меня.
context: Answers briefly.
your_name: Asker
