"""Tiny random models that see, written by transformers, and what transformers makes of pictures for them.

folder = build_seer(tmp_path / "tiny", "idefics3")
inputs = reference_inputs(folder, "<image>What is it?", [picture(90, 60)])
logits = reference_model(folder)(**inputs).logits
"""

import copy
import json

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer

from tests.tiny_models import BOS_ID, DEFAULTS, EOS_ID, randomize, write_tokenizer

_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
# The first of each is the one whose rows the tower gives.
TOKENS = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "gemma4": ["<|image|>", "<|image>", "<image|>"],
    "qwen3": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
}
# What a template writes for a picture.
FORMS = {
    "idefics3": "<image>",
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
    "qwen3": "<|vision_start|><|image_pad|><|vision_end|>",
}
PROCESSORS = {
    "idefics3": ("Idefics3", {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}),
    "gemma3": ("Gemma3", {"size": {"height": 48, "width": 48}, "image_seq_length": 9}),
    "gemma4": ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
    "qwen3": (
        "Qwen2VL",
        {
            "patch_size": 8,
            "size": {"shortest_edge": 1024, "longest_edge": 2**18},
            "image_mean": [0.4, 0.5, 0.6],
            "image_std": [0.5, 0.4, 0.3],
        },
    ),
}
_VIT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "depth": 3,
    "num_heads": 2,
    "patch_size": 8,
    "out_hidden_size": 128,
    "num_position_embeddings": 25,
}
_DEEP = {**_QWEN, "deepstack_visual_indexes": [0, 1]}
_IDEFICS = ({**DEFAULTS["llama"], "model_type": "llama"}, {**_VIT, "image_size": 32, "patch_size": 8})


def _three_axes(text, sections, **more):
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections, "mrope_interleaved": True}
    return {**text, "head_dim": 32, "rope_parameters": rotary | more}


# Each model type's family, and its decoder's and its tower's settings.
SEERS = {
    "idefics3": ("idefics3", *_IDEFICS),
    "smolvlm": ("idefics3", *_IDEFICS),
    "gemma3": ("gemma3", DEFAULTS["gemma3_text"], {**_VIT, "image_size": 48, "patch_size": 4}),
    "gemma4": (
        "gemma4",
        {**DEFAULTS["gemma4_text"], "use_bidirectional_attention": "vision"},
        {**_VIT, "num_key_value_heads": 2, "head_dim": 32, "patch_size": 4, "position_embedding_size": 256},
    ),
    "gemma4_unified": (
        "gemma4",
        {**DEFAULTS["gemma4_unified_text"], "use_bidirectional_attention": "vision"},
        {"patch_size": 4, "mm_embed_dim": 128, "output_proj_dims": 128, "mm_posemb_size": 96},
    ),
    "qwen3_vl": ("qwen3", _three_axes({**DEFAULTS["qwen3"], "num_hidden_layers": 3}, [6, 5, 5]), _DEEP),
    "qwen3_vl_moe": ("qwen3", _three_axes(DEFAULTS["qwen3_moe"], [6, 5, 5]), _DEEP),
    "qwen3_5": ("qwen3", _three_axes(DEFAULTS["qwen3_5_text"], [3, 3, 2], partial_rotary_factor=0.5), _QWEN),
}
VOCAB_SIZE = 416


def picture(width, height, seed=0):
    """Smooth blots of colour, so that scaling leaves something to see."""
    blots = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    return Image.fromarray(blots).resize((width, height), Image.Resampling.BICUBIC)


def seeing_template(form):
    """ChatML, with content as text or as parts."""
    return (
        "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{% if part.type == 'image' %}}{form}{{% else %}}{{{{ part.text }}}}{{% endif %}}"
        "{% endfor %}{% endif %}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def build_seer(folder, model_type="idefics3", *, text=None, vision=None, dtype=torch.float16, seed=0):
    """Writes a float model and returns its folder. `text` and `vision` override those configs' fields."""
    import transformers

    family, text_config, vision_config = SEERS[model_type]
    write_tokenizer(folder, chat_template=seeing_template(FORMS[family]))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(TOKENS[family])
    tokenizer.save(str(folder / "tokenizer.json"))
    filler, start, end, *more = map(tokenizer.token_to_id, TOKENS[family])
    values = {
        "idefics3": {"image_token_id": filler, "scale_factor": 2, "pad_token_id": 0},
        "gemma3": {"image_token_index": filler, "boi_token_index": start, "eoi_token_index": end},
        "gemma4": {"image_token_id": filler, "boi_token_id": start, "eoi_token_id": end},
        "qwen3": {"image_token_id": filler, "vision_start_token_id": start, "vision_end_token_id": end},
    }[family]
    values |= {"gemma3": {"mm_tokens_per_image": 9}, "qwen3": {"video_token_id": sum(more)}}.get(family, {})
    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS_ID, "eos_token_id": EOS_ID, "pad_token_id": 0}
    if model_type == "gemma4":
        ids["vocab_size_per_layer_input"] = VOCAB_SIZE
    values["text_config"] = {**text_config, **ids, **(text or {})}
    values["vision_config"] = {**vision_config, **(vision or {})}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(values))
    with torch.random.fork_rng():
        model = randomize(transformers.AutoModelForImageTextToText.from_config(config), seed)
        _randomize_tower(model, seed)
    model.to(dtype).save_pretrained(folder)
    name, settings = PROCESSORS[family]
    getattr(transformers, f"{name}ImageProcessorPil")(**copy.deepcopy(settings)).save_pretrained(folder)
    return folder


@torch.no_grad()
def _randomize_tower(model, seed):
    """Convolutions, and Gemma 4's buffers. Its bounds are near enough to clip."""
    torch.manual_seed(seed)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.ndim > 3:
            tensor.normal_(std=0.05)
        elif name.endswith(("_min", "_max")):
            tensor.uniform_(0.8, 1.6).mul_(1 if name.endswith("max") else -1)
        elif name.endswith(("std_bias", "std_scale")):
            tensor.normal_(mean=1, std=0.3)


def reference_model(folder):
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    return model.eval().requires_grad_(False)


def reference_inputs(folder, prompt, images):
    """The model's arguments for a prompt that has its family's form once for each picture, with no BOS."""
    import transformers

    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    family = SEERS[model_type][0]
    processor = getattr(transformers, f"{PROCESSORS[family][0]}ImageProcessorPil").from_pretrained(folder)
    tokenizer, filler = transformers.PreTrainedTokenizerFast.from_pretrained(folder), TOKENS[family][0]
    if family == "idefics3":
        whole = transformers.Idefics3Processor(processor, tokenizer, image_seq_len=4)
        return dict(whole(text=[prompt], images=[images], add_special_tokens=False, return_tensors="pt"))
    # The other whole processors need torchvision, or a tokenizer with more names.
    inputs = dict(processor(images, return_tensors="pt"))
    inputs.pop("num_crops", None)
    if family == "gemma3":
        runs = [f"\n\n<start_of_image>{filler * 9}<end_of_image>\n\n"] * len(images)
    elif family == "gemma4":
        runs = [f"<|image>{filler * int(count)}<image|>" for count in inputs.pop("num_soft_tokens_per_image")]
    else:
        runs = [
            f"<|vision_start|>{filler * int(grid.prod() // 4)}<|vision_end|>"
            for grid in inputs["image_grid_thw"]
        ]
    first, *rest = prompt.split(FORMS[family])
    text = first + "".join(run + piece for run, piece in zip(runs, rest, strict=True))
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    if model_type == "gemma4_unified":
        inputs = _large_patches(inputs)
    kinds = (ids == tokenizer.convert_tokens_to_ids(filler)).long()
    return {
        **inputs,
        "input_ids": ids,
        "token_type_ids" if family == "gemma3" else "mm_token_type_ids": kinds,
    }


def _large_patches(inputs, side=3, patch=4):
    """The unified models' processor needs torchvision. It joins the plain one's patches into squares."""
    pixels = torch.zeros(len(inputs["pixel_values"]), 70, 3 * (side * patch) ** 2)
    positions = torch.full((len(pixels), 70, 2), -1)
    for index, (small, places) in enumerate(
        zip(inputs["pixel_values"], inputs["image_position_ids"], strict=True)
    ):
        columns = (int(places[:, 0].max()) + 1) // side
        for values, (x, y) in zip(small, places.tolist(), strict=True):
            if x >= 0:
                token = y // side * columns + x // side
                square = pixels[index, token].view(side, patch, side, patch, 3)
                square[y % side, :, x % side] = values.view(patch, patch, 3)
                positions[index, token] = torch.tensor([x // side, y // side])
    return {"pixel_values": pixels, "image_position_ids": positions}


def reference_rows(folder, image):
    """A picture's tokens, the rows that enter the decoder for it, and the deepstack's."""
    model = reference_model(folder)
    family = SEERS[model.config.model_type][0]
    inputs, seen = reference_inputs(folder, FORMS[family], [image]), {}
    decoder = model.model.text_model if family == "idefics3" else model.model.language_model
    decoder.register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True)
    model(**inputs)
    ids = inputs["input_ids"][0]
    rows = seen["inputs_embeds"][0, ids == model.config.image_token_id]
    return ids.tolist(), rows, tuple(seen.get("deepstack_visual_embeds") or ())
