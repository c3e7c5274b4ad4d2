"""Tiny random model folders, written by transformers, with working tokenizers.

folder = build_model(tmp_path / "tiny", "llama", chat_template=CHATML)
model = load(folder, bits=4)
"""

import copy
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
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LOCAL_EXPERTS = {**_LLAMA, "intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2}
_WINDOWED = {**_LLAMA, "head_dim": 32, "sliding_window": 24}
_SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
_DELTA_NET = {
    **_LLAMA,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_SHARED_EXPERT = {**_EXPERTS, "shared_expert_intermediate_size": 64}
_LFM2 = {**_LLAMA, "layer_types": ["conv", "full_attention"]}
_GEMMA4 = {
    **_WINDOWED,
    "global_head_dim": 64,
    "layer_types": _SLIDING_THEN_FULL,
    "final_logit_softcapping": 8.0,
}
# Give these with "gemma4_text". The first is as E2B, and the second as 26B-A4B.
GEMMA4_SHARED_KV = {
    "num_hidden_layers": 4,
    "layer_types": _SLIDING_THEN_FULL * 2,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
DEFAULTS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 64},
    "opt": {**_SIZES, "ffn_dim": 256},
    "gpt_neox": {**_SIZES, "intermediate_size": 256},
    "gptj": {**_SIZES, "n_inner": 256, "rotary_dim": 16},
    "gpt2": {**_SIZES, "n_inner": 256},
    "gemma2": {**_WINDOWED, "query_pre_attn_scalar": 48},
    "gemma3_text": {**_WINDOWED, "query_pre_attn_scalar": 48, "layer_types": _SLIDING_THEN_FULL},
    "gemma4_text": {**_GEMMA4, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": VOCAB_SIZE},
    "gemma4_unified_text": _GEMMA4,
    "glm4": {**_LLAMA, "head_dim": 32},
    "glm4_moe": {**_LLAMA, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gpt_oss": {**_WINDOWED, **_LOCAL_EXPERTS},
    "granite": {**_LLAMA, **_GRANITE},
    "granitemoe": {**_LOCAL_EXPERTS, **_GRANITE},
    "lfm2": {**_LFM2, "block_multiple_of": 64},
    "lfm2_moe": {**_LFM2, **_EXPERTS, "num_dense_layers": 1},
    "ministral3": {**_LLAMA, "head_dim": 32},
    "mixtral": _LOCAL_EXPERTS,
    "phi3": _LLAMA,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": {**_DELTA_NET, **_SHARED_EXPERT},
    "qwen3_moe": {**_LLAMA, **_EXPERTS, "norm_topk_prob": True},
    "qwen3_next": {**_DELTA_NET, **_SHARED_EXPERT},
    "smollm3": {**_LLAMA, "no_rope_layer_interval": 2},
}
LEARNED_BUFFERS = ("layer_scalar", "expert_bias", "e_score_correction_bias")


def build_model(
    folder, model_type="llama", *, tokenizer="bpe", chat_template=None, dtype=torch.float16, seed=0, **config
):
    """Writes a float model and returns its folder. `config` overrides transformers' config fields.

    `tokenizer` is "bpe" (byte-level, in tokenizer.json) or "sentencepiece" (tokenizer.model alone).
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS_ID, "eos_token_id": EOS_ID, "pad_token_id": None}
    values = copy.deepcopy({**ids, **DEFAULTS.get(model_type, {}), **config})  # transformers edits them
    with torch.random.fork_rng():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **values))
    randomize(model, seed).to(dtype).save_pretrained(folder)
    write_tokenizer(folder, tokenizer, chat_template)
    return folder


def randomize(model, seed=0):
    """transformers starts with zero biases, unit norms and flat attention, which would hide mistakes."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        for name, parameter in model.named_parameters():
            if parameter.ndim == 3 and parameter.shape[1] == 1:  # a convolution's taps
                parameter.normal_(std=0.5)
            elif parameter.ndim in (2, 3):
                parameter.normal_(std=0.08)
            else:
                parameter.normal_(mean=float(name.endswith(("weight", "scale"))), std=0.1)
        for name, buffer in model.named_buffers():
            if name.endswith(LEARNED_BUFFERS):
                buffer.normal_(mean=float(name.endswith("scalar")), std=0.1)
    return model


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
