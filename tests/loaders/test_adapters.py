"""Adapters that the peft package wrote, against its merged models."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from halfbyte.kernels.batch import Batch, Span
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.local.adapters import LocalAdapter, find_adapter, is_copy_of, local_adapters
from halfbyte.loaders.sources.local.listing import local_models
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.events import Delta, Finished
from halfbyte.modules.engine.request import Request, Sampling
from tests.gguf_writer import from_folder
from tests.tiny_adapters import as_gguf, build_adapter, merged_logits
from tests.tiny_models import GEMMA4_SHARED_KV, build_model, edit_json, edit_tensors, load, logit_error

pytestmark = pytest.mark.slow

TOKENS = list(range(5, 45))
WEIGHTS, QUERY = "adapter_model.safetensors", "base_model.model.model.layers.0.self_attn.q_proj"
PATTERNS = {
    "rank_pattern": {"down_proj": 9, r"^model\.layers\.1\.self_attn\.k_proj": 1},
    "alpha_pattern": {"layers.0.mlp.up_proj": 20, r"[qv]_proj": 2.5},
}
# The model, its config, and the adapter's.
CASES = {
    "patterns": ("llama", {}, PATTERNS),
    "rslora": ("qwen2", {}, {"use_rslora": True, **PATTERNS}),
    "head": ("granite", {}, {"target_modules": ["v_proj", "lm_head"]}),
    "fused": ("phi3", {}, {}),
    "interleaved": ("gpt_neox", {}, {}),
    "transposed": ("gpt2", {}, {"fan_in_fan_out": True}),
    "projected": ("opt", {"word_embed_proj_dim": 64}, {}),
    "layer inputs": ("gemma4_text", GEMMA4_SHARED_KV, {}),
    "convolution": ("lfm2", {}, {}),
    "beside experts": (
        "qwen3_next",
        {},
        {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj", "shared_expert_gate"]},
    ),
    "no family": ("gemma", {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}, {}),
}


def adapted_logits(model, path):
    adapter = model.adapters.get(LocalAdapter(path.name, path))
    return model.runner.forward(Batch.of([Span(TOKENS, 0, range(2), len(TOKENS), adapter=adapter)])).clone()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A LLaMA, and two adapters for it."""
    home = tmp_path_factory.mktemp("adapters")
    build_model(home / "base")
    build_adapter(home / "first", home / "base")
    build_adapter(home / "second", home / "base", seed=1, r=7, target_modules=["q_proj", "v_proj"])
    return home


@pytest.fixture(scope="module")
def base(home):
    return load(home / "base", "cpu", bits=4)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_the_merged_model(tmp_path, case):
    model_type, config, settings = CASES[case]
    folder = build_model(tmp_path / "base", model_type, **config)
    expected = merged_logits(build_adapter(tmp_path / "lora", folder, **settings), TOKENS)
    for kernels, bound in (("reference", 1e-4), ("cpu", 0.01)):
        assert logit_error(adapted_logits(load(folder, kernels), tmp_path / "lora"), expected) < bound


def test_either_kind_of_adapter_suits_either_kind_of_base(home, tmp_path):
    expected = merged_logits(build_adapter(tmp_path / "lora", home / "base"), TOKENS)
    converted = as_gguf(tmp_path / "lora", tmp_path / "lora.gguf", "llama", 4, 2)
    rounded = as_gguf(tmp_path / "lora", tmp_path / "lora-q8.gguf", "llama", 4, 2, type_name="Q8_0")
    for path in (home / "base", from_folder(home / "base").write(tmp_path / "base.gguf")):
        model = load(path)
        for adapter, bound in ((tmp_path / "lora", 1e-4), (converted, 1e-4), (rounded, 0.02)):
            assert logit_error(adapted_logits(model, adapter), expected) < bound


def test_a_base_whose_heads_stay_in_the_converters_order_takes_the_adapter_in_that_order(tmp_path):
    """Cycling the base's heads by hand must change nothing."""
    folder = build_model(tmp_path / "base", "qwen3_5_text")
    model = build_adapter(tmp_path / "lora", folder)
    own = {
        name.replace(".base_layer", ""): one.clone()
        for name, one in model.get_base_model().state_dict().items()
    }
    expected, prefix, changes = merged_logits(model, TOKENS), "model.layers.0.linear_attn.", {}
    for name in (
        "in_proj_qkv",
        "conv1d",
        "in_proj_z",
        "in_proj_a",
        "in_proj_b",
        "out_proj",
        "A_log",
        "dt_bias",
    ):
        key = next(key for key in (prefix + name, f"{prefix}{name}.weight") if key in own)
        values = own[key].T if name == "out_proj" else own[key]
        heads = values[-128:]
        heads.copy_(heads.unflatten(0, (4, -1))[[0, 2, 1, 3]].flatten(0, 1))
        changes[key] = own[key]
    edit_tensors(folder / "model.safetensors", changes)
    edit_json(folder / "config.json", linear_value_heads_cycled=True)
    assert logit_error(adapted_logits(load(folder), tmp_path / "lora"), expected) < 1e-4


def run(engine, adapters):
    """Each request's tokens with their logprobs, and how many of its prompt's tokens were reused."""
    for index, adapter in enumerate(adapters):
        engine.submit(
            index,
            Request(tuple(TOKENS), 6, Sampling(temperature=0), logprobs=0, ignore_eos=True, adapter=adapter),
        )
    replies, reused = [[] for _ in adapters], [None] * len(adapters)
    while engine.busy:
        for index, event in engine.step():
            replies[index] += event.tokens if isinstance(event, Delta) else ()
            reused[index] = event.timings.cache_n if isinstance(event, Finished) else None
    return replies, reused


def test_adapters_share_a_batch_and_no_pages(home):
    model = load(home / "base", "cpu", bits=4, context_size=512)
    choices = [None, *(LocalAdapter(name, home / name) for name in ("first", "second"))]
    engine = Engine(model.runner, model.tokenizer, adapters=model.adapters)
    alone = [run(engine, [choice]) for choice in choices]
    assert [reused for _, reused in alone] == [[0]] * 3
    assert alone[0][0] != alone[1][0] != alone[2][0] != alone[0][0]
    assert run(engine, choices) == ([replies[0] for replies, _ in alone], [32] * 3)
    fresh = Engine(model.runner, model.tokenizer, adapters=model.adapters)
    assert run(fresh, choices) == ([replies[0] for replies, _ in alone], [0] * 3)


def test_an_adapter_that_is_saved_again_is_read_again(home, base, tmp_path):
    adapter = LocalAdapter("mine", shutil.copytree(home / "first", tmp_path / "mine"))
    before = base.adapters.get(adapter)
    assert base.adapters.get(adapter) is before
    edit_json(adapter.path / "adapter_config.json", lora_alpha=12)
    after = base.adapters.get(adapter)
    assert after.key != before.key and after.updates["0.0.query"].scale == 3


def pair(module, outputs=128, fill=1.0):
    return {
        f"{module}.lora_A.weight": torch.ones(2, 128),
        f"{module}.lora_B.weight": torch.full((outputs, 2), fill),
    }


REFUSALS = [
    ({"use_dora": True}, {}, "use_dora"),
    ({"peft_type": "IA3"}, {}, "IA3"),
    ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
    ({"bias": "all"}, {}, "trained biases"),
    ({"init_lora_weights": "pissa"}, {}, "pissa"),
    ({"lora_alpha": "much"}, {}, "lora_alpha"),
    ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern"),
    ({}, {f"{QUERY}.lora_B.weight": None}, "lacks one of"),
    ({}, {f"{QUERY}.lora_B.weight": torch.ones(128, 3)}, "share no rank"),
    ({}, {"base_model.model.model.norm.weight": torch.ones(128)}, "model.norm.weight"),
    ({}, pair(QUERY, fill=torch.nan), "not finite"),
    ({}, pair(QUERY, 96), r"does not fit base: its .*q_proj is \[96, 128\], and the model's is \[128, 128\]"),
    ({}, pair(QUERY.replace(".0.", ".2.")), "does not fit base: it changes layers.2.self_attn.q_proj"),
    ({}, pair("base_model.model.model.layers.0.mlp.experts.1.up_proj"), "routed experts"),
    ({}, pair("base_model.model.model.vision_tower.layers.0.self_attn.q_proj"), "tower"),
]


@pytest.mark.parametrize(("config", "tensors", "reason"), REFUSALS, ids=[case[2][:20] for case in REFUSALS])
def test_what_is_not_supported_or_does_not_fit_is_refused_by_name(
    home, base, tmp_path, config, tensors, reason
):
    folder = shutil.copytree(home / "first", tmp_path / "lora")
    edit_json(folder / "adapter_config.json", **config)
    edit_tensors(folder / WEIGHTS, tensors)
    with pytest.raises(LoadError, match=reason):
        base.adapters.get(LocalAdapter("lora", folder))


def test_an_old_pickle_and_a_tower_that_was_never_trained_change_nothing(home, base, tmp_path):
    folder = shutil.copytree(home / "first", tmp_path / "lora")
    edit_tensors(
        folder / WEIGHTS, pair("base_model.model.model.vision_tower.layers.0.self_attn.q_proj", fill=0.0)
    )
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    assert torch.equal(adapted_logits(base, folder), adapted_logits(base, home / "first"))


def test_a_pickle_runs_no_code(home, base, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    shutil.copy(home / "first/adapter_config.json", tmp_path)
    torch.save({"weight": Code()}, tmp_path / "adapter_model.bin")
    with pytest.raises(LoadError, match="could run code"):
        base.adapters.get(LocalAdapter("lora", tmp_path))
    assert not (tmp_path / "ran").exists()


def test_adapters_are_listed_apart_from_models(home, tmp_path):
    shutil.copytree(home / "first", tmp_path / "run/checkpoint-5")
    shutil.copy(home / "base/config.json", shutil.copytree(home / "first", tmp_path / "Taken"))
    as_gguf(home / "first", tmp_path / "loose.gguf", "llama", 4, 2)
    assert [one.name for one in local_adapters([tmp_path], ["taken"])] == [
        "loose",
        "Taken@lora",
        "run/checkpoint-5",
    ]
    assert local_models([tmp_path], stores=()) == []
    assert find_adapter(str(tmp_path / "run/checkpoint-5" / WEIGHTS), [tmp_path]).name == "run/checkpoint-5"
    with pytest.raises(LoadError, match="neither a folder with adapter_config"):
        find_adapter(str(home / "base"), [tmp_path])


@pytest.mark.parametrize(
    "stated",
    [
        "Qwen/Qwen3-4B",
        "unsloth/qwen3-4b-unsloth-bnb-4bit",
        "/c/models--Qwen--Qwen3-4B/snapshots/1a2b/",
        r"D:\m\Qwen3-4B",
    ],
)
def test_a_stated_base_is_known_in_its_copies_names(tmp_path, stated):
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=stated)
    base = LocalAdapter("lora", tmp_path).stated_base()
    assert is_copy_of("Qwen_Qwen3-4B-GGUF:Q4_K_M", base) and is_copy_of("qwen3:4b", base)
    assert not is_copy_of("Qwen_Qwen3-14B", base)
