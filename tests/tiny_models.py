"""Tiny random model folders, written by transformers, with working tokenizers.

folder = build_model(tmp_path / "tiny", "llama", chat_template=CHATML)
model = load(folder, bits=4)
"""

import io
import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from halfbyte.kernels.batch import Batch, Span, pages_for
from halfbyte.modules.model.load import load_model
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load

VOCAB_SIZE = 384
BOS_ID, EOS_ID = 1, 2  # in both kinds of tokenizer
CHATML = (
    "{{ bos_token }}{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then the dog wakes up.",
    "Hello there! How are you today? I am a small model with nothing to say.",
    "A user asks the assistant a question, and the system tells it how to answer.",
    "Numbers such as 0, 1, 2, 3, 5, 8 and 13 follow one another in this sequence.",
]

_SIZES = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}
_LLAMA = {**_SIZES, "intermediate_size": 256, "num_key_value_heads": 2}
DEFAULTS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 64},
    "opt": {**_SIZES, "ffn_dim": 256},
    "gpt_neox": {**_SIZES, "intermediate_size": 256},
    "gptj": {**_SIZES, "n_inner": 256, "rotary_dim": 16},
    "gpt2": {**_SIZES, "n_inner": 256},
}


def build_model(
    folder, model_type="llama", *, tokenizer="bpe", chat_template=None, dtype=torch.float16, seed=0, **config
):
    """Writes a float model and returns its folder. `config` overrides transformers' config fields.

    `tokenizer` is "bpe" (byte-level, in tokenizer.json) or "sentencepiece" (tokenizer.model alone).
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS_ID, "eos_token_id": EOS_ID, "pad_token_id": None}
    with torch.random.fork_rng(), torch.no_grad():
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(model_type, **{**ids, **DEFAULTS.get(model_type, {}), **config})
        )
        torch.manual_seed(seed)
        # transformers starts with zero biases, unit norms and flat attention, which would hide mistakes.
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2:
                parameter.normal_(std=0.08)
            else:
                parameter.normal_(mean=float(name.endswith("weight")), std=0.1)
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder, tokenizer, chat_template)
    return folder


def write_tokenizer(folder, kind="bpe", chat_template=None):
    """Both kinds cover every byte and start a text with <s>. "bpe" has ChatML's special tokens too."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
    if kind == "bpe":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=VOCAB_SIZE,
            special_tokens=["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(CORPUS, trainer)
        tokenizer.save(str(folder / "tokenizer.json"))
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    else:
        (folder / "tokenizer.model").write_bytes(train_sentencepiece())
        config["tokenizer_class"] = "LlamaTokenizer"
    if chat_template:
        config["chat_template"] = chat_template
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def train_sentencepiece(**overrides):
    """A tokenizer.model with LLaMA's settings."""
    import sentencepiece

    settings = {
        "vocab_size": VOCAB_SIZE,
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "hard_vocab_limit": False,
        "minloglevel": 2,
    }
    output = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=output, **{**settings, **overrides}
    )
    return output.getvalue()


def edit_json(path, drop=(), **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in (values | changes).items() if key not in drop}))


def edit_tensors(path, changes):
    """Replaces tensors of a safetensors file. None removes one."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


def load(folder, kernels="reference", **options):
    return load_model(
        plan_load(LoadOptions(model=str(folder), model_dir=folder.parent, kernels=kernels, **options))
    )


def logits_of(model, tokens):
    """[tokens, vocabulary], from one step."""
    span = Span(tokens, 0, range(pages_for(len(tokens))), outputs=len(tokens))
    return model.runner.forward(Batch.of([span])).clone()


def logit_error(actual, expected):
    return ((actual - expected).abs().max() / expected.abs().max()).item()
