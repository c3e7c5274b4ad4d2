halfbyte: 1
models:
  gptq:
    bits: 4
    group_size: 32
    context_size: 500
    threads: 1
    family: llama
