"""A GGUF's weights in a model: exactly the file's, and tied ones held once."""

import numpy as np
import pytest
import torch

from halfbyte.kernels.cpu import CpuBackend
from halfbyte.kernels.ops import Linear, Lookup
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats.ggml.decoder import Decoder
from halfbyte.modules.model.draft import load_draft, suits
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.model.offload import OffloadRunner
from tests.gguf_writer import Stored, from_folder, tiny_llama
from tests.scale.steps import LIMITS, TOKENS, lazy_model, logits_of_steps, plan_of
from tests.tiny_models import build_model, load, logit_error, logits_of

MIXED = {"token_embd": "Q6_K", "attn_q": "IQ2_S", "attn_k": "Q5_0", "attn_v": "BF16", "": "Q4_1"}


def as_floats(contents):
    """The same model in F32, as the `gguf` package decodes it, with each `.scale` multiplied in."""
    tensors = contents.tensors
    for name, tensor in tensors.items():
        if isinstance(tensor, Stored):
            tensors[name] = tensor.decode() * tensors.get(name.replace(".weight", ".scale"), np.float32(1))
    contents.tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith(".scale")}
    return contents


def table_and_head(model, backend):
    """The first op, and the head's weight, as `backend` is given them."""
    ops = list(DecoderGraph(model.spec).ops(model.with_head_for(backend, model.weights())))
    head = next(op for op in ops if isinstance(op, Linear) and op.out.name == "logits")
    assert isinstance(ops[0], Lookup)
    return ops[0], head.parts[0].weight


@pytest.mark.parametrize("tied", [False, True])
def test_mixed_types_and_scales_give_the_logits_of_the_decoded_file(tmp_path, tied):
    contents = tiny_llama(MIXED, tied=tied)
    for name, scale in (("attn_v", 0.3), ("ffn_up", -1.7)):
        contents.tensors[f"blk.0.{name}.scale"] = np.float32([scale])
    path = contents.write(tmp_path / "mixed.gguf")
    expected = logits_of(load(as_floats(contents).write(tmp_path / "floats.gguf")), TOKENS)
    assert logit_error(logits_of(load(path), TOKENS), expected) < 1e-5
    assert logit_error(logits_of(load(path, "cpu"), TOKENS), expected) < 8e-2


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox"])
def test_fused_and_transposed_linears_and_a_position_table_may_be_quantized(tmp_path, kind):
    contents = from_folder(build_model(tmp_path / kind, kind), {"embd": "Q5_1", "": "Q8_0"})
    path = contents.write(tmp_path / "quantized.gguf")
    expected = logits_of(load(as_floats(contents).write(tmp_path / "floats.gguf")), TOKENS)
    assert logit_error(logits_of(load(path), TOKENS), expected) < 1e-5
    assert logit_error(logits_of(load(path, "cpu"), TOKENS), expected) < 8e-2


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
def test_a_float_head_and_table_keep_their_type_in_a_quantized_file(tmp_path, name):
    contents = tiny_llama({"blk": "Q4_0", "": name})
    lookup, head = table_and_head(lazy_model(contents.write(tmp_path / "a.gguf")), CpuBackend(1))
    for weight, stored in ((lookup.table, "token_embd"), (head, "output")):
        assert weight.nbytes == contents.tensors[f"{stored}.weight"].data.nbytes
        assert np.array_equal(weight.float(), contents.tensors[f"{stored}.weight"].decode())
    assert not lookup.tied


@pytest.mark.parametrize(("name", "reads"), [("Q6_K", 8), ("F16", 0)])
def test_tied_embeddings_are_read_once_and_are_one_object(tmp_path, monkeypatch, name, reads):
    calls, read = [], Decoder.read
    monkeypatch.setattr(Decoder, "read", lambda *arguments: calls.append(1) or read(*arguments))
    model = lazy_model(tiny_llama(name, tied=True).write(tmp_path / "a.gguf"))
    lookup, head = table_and_head(model, CpuBackend(1))
    assert lookup.tied and head is lookup.table and len(calls) == reads
    footprint = model.footprint(CpuBackend(1))
    assert footprint.total == sum(footprint.layers) + head.nbytes


def test_a_float_file_is_rounded_as_its_folder_is(tmp_path):
    folder = build_model(tmp_path / "llama", tie_word_embeddings=True)
    path = from_folder(folder).write(tmp_path / "a.gguf")
    model, twin = load(path, "cpu", bits=4), load(folder, "cpu", bits=4)
    assert model.info.summary == twin.info.summary == "llama, rtn, 4-bit, group size 32"
    assert logit_error(logits_of(model, TOKENS), logits_of(twin, TOKENS)) < 1e-6
    assert isinstance(table_and_head(lazy_model(path, bits=4), CpuBackend(1))[1], QuantizedWeight)


@pytest.mark.parametrize("flags", [{"bits": 8}, {"bits": 0}, {"group_size": 128}])
def test_flags_that_a_quantized_file_does_not_match_are_refused(tmp_path, flags):
    path = tiny_llama("Q4_K").write(tmp_path / "a.gguf")
    with pytest.raises(LoadError, match=r"does not match a \(a.gguf is GGUF Q4_K_M\); drop the flag"):
        lazy_model(path, **flags)
    assert lazy_model(path, bits=4, group_size=32).rounding is None


@pytest.mark.parametrize(
    ("types", "stated", "name", "bits"),
    [
        ("Q5_0", 15, "Q4_K_M", 4),  # as when 256 does not divide the rows
        ("Q6_K", None, "Q6_K", 6),
        ({"ffn": "IQ3_S"}, 1, "IQ3_S", 3),
        ("BF16", 7, "BF16", 16),
    ],
)
def test_a_file_goes_by_its_stated_mix_or_else_its_commonest_type(tmp_path, types, stated, name, bits):
    contents = tiny_llama(types)
    del contents.metadata["general.file_type"]
    contents.metadata |= {"general.file_type": stated} if stated else {}
    info = load(contents.write(tmp_path / "a.gguf")).info
    assert (info.summary, info.precision, info.bits) == (f"llama, GGUF {name}", name, bits)


@pytest.mark.parametrize("name", ["token_embd", "blk.0.attn_k", "blk.0.ffn_down", "output"])
@pytest.mark.parametrize("types", ["Q8_0", "F16"])
def test_a_value_that_is_not_finite_is_named_as_the_file_names_it(tmp_path, types, name):
    contents = tiny_llama(types)
    contents.tensors[f"{name}.weight"].data.view(np.float16)[5, 0] = np.inf
    with pytest.raises(LoadError, match=rf"a.gguf: {name} is damaged: .* not all finite.*; download it"):
        load(contents.write(tmp_path / "a.gguf"))


def test_a_scale_that_is_not_finite_is_damage(tmp_path):
    contents = tiny_llama("Q8_0")
    contents.tensors["blk.0.ffn_up.scale"] = np.float32([np.nan])
    with pytest.raises(LoadError, match=r"blk.0.ffn_up is damaged"):
        load(contents.write(tmp_path / "a.gguf"))


def test_tied_embeddings_work_with_the_head_on_another_device(tmp_path):
    model, cpu = lazy_model(tiny_llama(MIXED, layers=2, tied=True).write(tmp_path / "a.gguf")), CpuBackend(1)
    staged = OffloadRunner(model, [(cpu, range(*ends)) for ends in [(0, 0), (0, 1), (1, 2)]], LIMITS)
    assert torch.equal(logits_of_steps(staged), logits_of_steps(model.runner(cpu, LIMITS)))
    staged = OffloadRunner(model, [(cpu, range(0)), (ReferenceBackend(), range(2))], LIMITS)
    assert (
        logit_error(logits_of_steps(staged), logits_of_steps(model.runner(ReferenceBackend(), LIMITS))) < 1e-5
    )


@pytest.mark.parametrize(("types", "summary"), [("Q4_0", "GGUF Q4_0"), ("F16", "rtn, 4-bit")])
def test_a_gguf_drafts_for_another(tmp_path, types, summary):
    target = tiny_llama("Q8_0", layers=2).write(tmp_path / "target.gguf")
    small = tiny_llama(types, width=128).write(tmp_path / "draft.gguf")
    draft = load_draft(plan_of(target, draft_model=str(small), kernels="cpu").draft)
    assert summary in draft.info.summary and suits(draft, load(target, "cpu"))
