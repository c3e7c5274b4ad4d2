"""A real llama checkpoint that acts as an agent: it thinks, then makes one call until it has read PASSWORD.

Each token depends on the one before it, and on one attention head that looks for PASSWORD in the context.
So it gives its ANSWER only if a tool's result has really come back to it.
"""

import argparse
import inspect
import json
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

PASSWORD, THOUGHT, ANSWER = "narwhal-42", "The note will say.", "I have read the note."
START, END = "<|im_start|>", "<|im_end|>"
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
WIDTH, VOCABULARY = 64, 4096
ALWAYS, IS_PASSWORD, SAW_PASSWORD, FIRST_CUE = range(4)  # the hidden state's features
TEMPLATE = r"""
{%- if tools %}
{{- '<|im_start|>system\nCall these tools in <tool_call> tags.\n' }}
{%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
{{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\n' }}
{%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}
{{- message.content or '' }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\n' }}{% if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""


def write_scripted_agent(folder: Path, tool: str, arguments: dict[str, str], context: int = 131072) -> Path:
    call = f"\n{json.dumps({'name': tool, 'arguments': arguments})}\n"
    tokenizer, ids = _tokenizer([THOUGHT, call, ANSWER])
    script = ["\n", "<think>", THOUGHT, "</think>", "<tool_call>", call, "</tool_call>", END]
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": context,
        "rope_theta": 1e12,  # so that a head's last feature does not turn
        "bos_token_id": None,
        "eos_token_id": ids[END],
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": TEMPLATE}
    folder.mkdir(parents=True)
    save_file(_tensors(ids, [*pairwise(script), (ANSWER, END)]), folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _tokenizer(pieces: list[str]) -> tuple[Tokenizer, dict[str, int]]:
    """An ordinary BPE, with one more token for each piece that the model writes; and the script's ids."""
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = words
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 32, initial_alphabet=words.alphabet(), show_progress=False
    )
    trained.train_from_iterator(map(inspect.getsource, (argparse, inspect)), trainer)
    model = json.loads(trained.to_str())["model"]
    vocabulary, ids = model["vocab"], {}
    for piece in ("\n", *pieces):
        spelled = "".join(word for word, _ in words.pre_tokenize_str(piece))
        ids[piece] = vocabulary.setdefault(spelled, len(vocabulary))
    tokenizer = Tokenizer(models.BPE(vocabulary, list(map(tuple, model["merges"]))))
    tokenizer.pre_tokenizer, tokenizer.decoder = words, decoders.ByteLevel()
    tokenizer.add_special_tokens([START, END])
    tokenizer.add_tokens([*TAGS, PASSWORD])
    return tokenizer, ids | {text: tokenizer.token_to_id(text) for text in (END, *TAGS, PASSWORD)}


def _tensors(ids: dict[str, int], successors: list[tuple[str, str]]) -> dict[str, np.ndarray]:
    embedding, head = np.zeros((2, VOCABULARY, WIDTH), np.float16)
    embedding[:, ALWAYS] = embedding[ids[PASSWORD], IS_PASSWORD] = 1
    head[ids[END], ALWAYS] = 4
    for feature, (cue, successor) in enumerate(successors, FIRST_CUE):
        embedding[ids[cue], feature] = 1
        head[ids[successor], feature] += 16
        if cue == "</think>":  # the answer beats the call only with both features
            head[ids[ANSWER], [feature, SAW_PASSWORD]] = 12, 8

    query, key, value, output, nothing = np.zeros((5, WIDTH, WIDTH), np.float16)
    query[-1, ALWAYS] = key[-1, IS_PASSWORD] = 4
    value[0, IS_PASSWORD] = 1
    output[SAW_PASSWORD, 0] = (2 / WIDTH) ** 0.5  # undoes the norm of a row with two features
    linears = {"self_attn.q": query, "self_attn.k": key, "self_attn.v": value, "self_attn.o": output}
    linears |= dict.fromkeys(("mlp.gate", "mlp.up", "mlp.down"), nothing)
    norms = ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm")
    return {
        "model.embed_tokens.weight": embedding,
        "lm_head.weight": head,
        **{f"model.layers.0.{name}_proj.weight": weight for name, weight in linears.items()},
        **{f"model.{name}.weight": np.ones(WIDTH, np.float16) for name in norms},
    }
