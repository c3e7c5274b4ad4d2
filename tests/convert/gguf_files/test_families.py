"""Float GGUFs of every family: against the folder's logits, and against llama.cpp's own conversion."""

import gguf
import numpy as np
import pytest
import torch
from tokenizers import AddedToken, Tokenizer

from halfbyte.loaders.checkpoints.selection import open_checkpoint
from halfbyte.loaders.families import FAMILIES
from halfbyte.loaders.sources.gguf.header import read_header
from halfbyte.modules.convert.gguf.architectures import OF_FAMILY
from tests.convert.commands import convert
from tests.convert.gguf_files.models import (
    CONVERTED,
    LLAMA3,
    MODELS,
    YARN,
    assert_same_logits,
    build_case,
    plan_of,
)
from tests.loaders.families.models import tensors_of
from tests.loaders.gguf.test_dialects import FORMS, read
from tests.shared import shared_path
from tests.tiny_models import build_model, edit_json, edit_tensors

pytestmark = pytest.mark.slow

# What llama.cpp's converter joins for its newest builds alone.
MERGED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
# The keys that say what is the default or is unused, or that follow from draft layers.
UNSTATED = (
    "vocab_size",
    "nextn_predict_layers",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
)


@pytest.mark.parametrize("case", MODELS)
def test_a_file_gives_its_folders_logits(folder_of, file_of, caplog, case):
    assert_same_logits(file_of(case), folder_of(case))
    assert "not applied" not in caplog.text and "has no chat template" not in caplog.text


def test_a_tower_is_left_out_with_a_warning(folder_of, caplog):
    plan_of(folder_of("idefics3"))
    assert "Only the text decoder is written" in caplog.text


def test_every_family_is_written_but_those_that_llama_cpp_lacks():
    assert {family.name for family in FAMILIES} - OF_FAMILY.keys() == {"opt", "gptj"}


@pytest.mark.parametrize("name", CONVERTED)
def test_tensors_and_settings_are_those_of_llama_cpps_converter(out, name):
    folder, own = shared_path(f"families/{name}"), shared_path(f"families/{name}-F16.gguf")
    assert convert(folder, "--to", "gguf", "--out", out, *["--dtype", "fp16"] * (name != "gpt_oss")) == 0
    written, expected = read_header(out), read_header(own)
    prefix, layers = f"{expected.architecture}.", len(open_checkpoint(folder).spec.layers)
    assert (written.architecture, written.file_type) == (expected.architecture, expected.file_type)
    for key in (key.removeprefix(prefix) for key in expected.metadata if key.startswith(prefix)):
        value = expected.metadata[prefix + key]
        if key == "feed_forward_length" and f"{prefix}expert_feed_forward_length" in expected.metadata:
            continue
        value = (
            layers
            if key == "block_count"
            else value[:layers]
            if key.endswith("_layers") and isinstance(value, list)
            else value
        )
        if key not in UNSTATED and (key != "full_attention_interval" or layers >= 4):
            assert written.metadata[prefix + key] == (
                value if isinstance(value, str) else pytest.approx(value)
            ), key

    ours, theirs = ({one.name: one for one in gguf.GGUFReader(path).tensors} for path in (out, own))
    for tensor_name, tensor in theirs.items():
        if tensor_name.startswith(f"blk.{layers}."):
            continue
        module = tensor_name.split(".")[-2]
        parts = [ours.pop(tensor_name.replace(module, part)) for part in MERGED.get(module, (module,))]
        values = np.concatenate([gguf.dequantize(part.data, part.tensor_type) for part in parts])
        np.testing.assert_allclose(
            values,
            gguf.dequantize(tensor.data, tensor.tensor_type),
            rtol=1e-6,
            atol=1e-7,
            err_msg=tensor_name,
        )
        assert name == "gpt_oss" or {part.tensor_type for part in parts} == {tensor.tensor_type}
    assert not ours


@pytest.mark.parametrize("name", ["phi3-short", "qwen3_5"])
def test_a_gguf_keeps_its_model_and_its_keys(out, name):
    source = shared_path(f"families/{name}-F16.gguf")
    assert convert(source, "--to", "gguf", "--out", out) == 0
    assert_same_logits(out, source)
    written, own = (gguf.GGUFReader(path).fields for path in (out, source))
    for key in (key for key in own if key.startswith(("general.", "tokenizer."))):
        assert (written[key].types, written[key].contents()) == (own[key].types, own[key].contents())


@pytest.mark.parametrize("form", ["early Mixtral", "Ollama's gpt-oss", "Ollama's Gemma 4"])
def test_another_programs_form_becomes_llama_cpps(tmp_path, out, form):
    (name, settings, edits), expected = FORMS[form], tmp_path / "expected.gguf"
    contents = read(name, settings)
    for edit in edits:
        edit(contents)
    for source, path in (
        (contents.write(tmp_path / "form.gguf"), out),
        (shared_path(f"families/{name}.gguf"), expected),
    ):
        assert convert(source, "--to", "gguf", "--out", path, "--dtype", "fp16") == 0
    own, usual = read_header(out), read_header(expected)
    assert own.tensors.keys() == usual.tensors.keys()
    keys = [
        key
        for key in usual.metadata
        if key.startswith(usual.architecture) or key.endswith(("ggml.model", "architecture"))
    ]
    assert [own.metadata.get(key) for key in keys] == [usual.metadata[key] for key in keys]
    if usual.metadata["tokenizer.ggml.model"] == "gpt2":
        assert own.metadata["tokenizer.ggml.pre"] == usual.metadata["tokenizer.ggml.pre"]


def test_linears_that_a_folder_keeps_apart_are_joined(tmp_path, out):
    folder, changes = build_model(tmp_path / "model", "phi3"), {}
    for name, tensor in tensors_of(folder).items():
        for fused, parts in {
            "qkv": {"q": 128, "k": 64, "v": 64},
            "gate_up": {"gate": 256, "up": 256},
        }.items():
            if f".{fused}_proj" in name:
                cut = tensor.split(list(parts.values()))
                changes |= {name: None} | {
                    name.replace(fused, part): one.clone() for part, one in zip(parts, cut, strict=True)
                }
    edit_tensors(folder / "model.safetensors", changes)
    assert convert(folder, "--to", "gguf", "--out", out) == 0
    assert_same_logits(out, folder)


def test_value_heads_that_take_turns_already_stay_in_place(tmp_path, out):
    folder = build_case(tmp_path / "model", "qwen3_5_text")
    edit_json(folder / "config.json", linear_value_heads_cycled=True)
    assert convert(folder, "--to", "gguf", "--out", out) == 0
    assert_same_logits(out, folder)


@pytest.mark.parametrize("differs", [False, True])
def test_a_tied_pair_that_is_stored_twice_is_written_once(tmp_path, out, differs):
    folder = build_case(tmp_path / "model", "llama-tied")
    head = tensors_of(folder)["model.embed_tokens.weight"] * (2 if differs else 1)
    edit_tensors(folder / "model.safetensors", {"lm_head.weight": head})
    assert convert(folder, "--to", "gguf", "--out", out) == 0
    assert ("output.weight" in read_header(out).tensors) == differs
    assert len(plan_of(folder).matrices[0].linears) == 2 - differs
    assert_same_logits(out, folder)


@pytest.mark.parametrize(("dtype", "type_name"), [(torch.bfloat16, "BF16"), (torch.float32, "F32")])
def test_floats_keep_their_type_and_every_bit(tmp_path, out, dtype, type_name):
    folder = build_model(tmp_path / "model", dtype=dtype)
    assert convert(folder, "--to", "gguf", "--out", out) == 0
    assert read_header(out).file_type == type_name
    written = open_checkpoint(out).store
    for name, tensor in tensors_of(folder).items():
        assert torch.equal(written[name].read().to(dtype), tensor)
        assert tensor.ndim == 1 or written[name].dtype == dtype


@pytest.mark.parametrize(
    ("name", "strips", "stated"), [("a-Phi3", False, "a-Phi 3"), ("a", True, "a (Phi-3)")]
)
def test_the_name_says_phi_3_just_if_tokens_take_spaces(tmp_path, out, name, strips, stated):
    folder = build_model(tmp_path / name, "phi3", vocab_size=400)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|endoftext|>", AddedToken("<|end|>", rstrip=strips)])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert convert(folder, "--to", "gguf", "--out", out) == 0
    assert read_header(out).metadata["general.name"] == stated
    own, written = (open_checkpoint(path).source.tokenizer() for path in (folder, out))
    assert written.encode("a<|end|> b") == own.encode("a<|end|> b")


def test_a_window_that_llama_cpp_ignores_is_kept_with_a_warning(tmp_path, out, caplog):
    folder = build_model(tmp_path / "model", "mistral", sliding_window=4)
    assert convert(folder, "--to", "gguf", "--out", out) == 0
    assert "its results differ past 4 tokens" in caplog.text
    assert_same_logits(out, folder)


@pytest.mark.parametrize(
    ("model_type", "config", "reason"),
    [
        ("opt", {}, "llama.cpp does not run opt models"),
        ("llama", {"hidden_act": "relu"}, "activation is relu, and in llama.cpp's llama that would be silu"),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 1.5}}, "rotary.frequencies"),
        ("qwen2", {"rope_parameters": LLAMA3}, "only linearly or by YaRN"),
        ("qwen3", {"attention_bias": True}, "its attn_output has a bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "normalize is false"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "layers[0].feed_forward is Mlp"),
        ("gemma2", {}, "mixer.scale is 0.144338"),
        ("gemma2", {"query_pre_attn_scalar": 32, "tie_word_embeddings": False}, "ties the head"),
        ("smollm3", {}, "layers[1].mixer.rotary is none"),
        ("lfm2_moe", {"use_expert_bias": False}, "choice_bias is false"),
    ],
)
def test_a_model_that_llama_cpp_would_run_otherwise_is_refused(
    tmp_path, out, capsys, model_type, config, reason
):
    folder = build_model(tmp_path / "model", model_type, **config)
    assert convert(folder, "--to", "gguf", "--out", out) == 1
    assert reason in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [folder]
