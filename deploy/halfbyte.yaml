# The server's flags, for `halfbyte --config`. Keys belong in the environment.
halfbyte: 1
model: HuggingFaceTB/SmolLM2-360M-Instruct
gptq-bits: 4
model-dir: /var/lib/halfbyte/models
user-data-dir: /var/lib/halfbyte/user_data

# Behind nginx.conf:
# subpath: /llm
# allow-host: [example.org]
