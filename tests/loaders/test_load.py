"""load_model: rounding while loading, the head, the context and memory."""

import logging
import pickle

import pytest
import torch

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import PAGE_TOKENS
from halfbyte.kernels.cpu.backend import CpuBackend
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats.floats import to_16_bits
from halfbyte.modules.model import load as load_module
from halfbyte.modules.model.memory import matrix_bytes, weight_memory
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load
from tests.kernels.cases import linear_op, random_weight
from tests.tiny_models import DEFAULTS, build_model, edit_json, load, logit_error, logits_of

TOKENS = list(range(5, 45))


def use_backend(monkeypatch, name="reference", free_bytes=1 << 40):
    backend = ReferenceBackend()
    backend.name, backend.free_bytes = name, lambda: free_bytes
    monkeypatch.setattr(load_module, "choose_backend", lambda *choice: backend)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", DEFAULTS)
def test_every_family_can_be_rounded_while_loading(tmp_path, model_type):
    folder = build_model(tmp_path, model_type)
    exact = logits_of(load(folder), TOKENS)
    fine, coarse = ((logits_of(load(folder, bits=bits), TOKENS) - exact).norm(dim=1) for bits in (8, 4))
    # The levels are about 10 times as close. Even 8 bits can send a few tokens to other experts.
    assert 0 < fine.median() < coarse.median() / 6
    assert coarse.median() < 0.6 * exact.norm(dim=1).median()


def test_the_log_and_the_info_say_what_was_loaded(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    info = load(build_model(tmp_path, intermediate_size=192), bits=4).info
    assert (info.format, info.bits, info.group_size) == ("rtn", 4, 32)
    assert "quantized while loading" in caplog.text and caplog.text.count(info.rounding_note) == 1
    assert "about a tenth" in info.rounding_note
    assert "`halfbyte quantize --no-sym --target-bits N`" in info.rounding_note
    assert "llama, rtn, 4-bit, group size 32, context 512, kernels reference" in caplog.text
    assert pickle.loads(pickle.dumps(info)) == info


def test_only_a_quantized_models_head_is_rounded_and_never_on_the_reference(llama, monkeypatch):
    exact, unquantized = load(llama, bits=4), load(llama)
    use_backend(monkeypatch, "cpu")
    rounded = load(llama, bits=4)
    assert exact.info.weight_bytes - rounded.info.weight_bytes == 384 * 128 - 384 * 3
    assert logit_error(logits_of(rounded, TOKENS), logits_of(exact, TOKENS)) < 0.02
    assert load(llama, bits=4, exact_head=True).info.weight_bytes == exact.info.weight_bytes
    assert load(llama).info.weight_bytes == unquantized.info.weight_bytes


def test_context_size(llama):
    edit_json(llama / "config.json", max_position_embeddings=20000)
    assert load(llama).info.context_size == 20000
    assert load(llama, context_size=20000).runner.limits.max_positions == 20000
    with pytest.raises(LoadError, match=r"20001 .* 20000"):
        load(llama, context_size=20001)


@pytest.mark.parametrize(("spare_pages", "pages"), [(1000, 64), (40, 40), (3, 16)])
def test_pages_shrink_to_memory_but_hold_one_context(llama, monkeypatch, spare_pages, pages):
    checkpoint = open_native_checkpoint(llama)
    spare_bytes = spare_pages * PAGE_TOKENS * checkpoint.spec.kv_bytes_per_token
    use_backend(monkeypatch, free_bytes=weight_memory(checkpoint) + spare_bytes)
    model = load_module.load_model(
        plan_load(LoadOptions(model=llama.name, model_dir=llama.parent)), sequences=4
    )
    assert model.runner.limits.pages == pages


def test_a_model_too_large_for_memory_is_refused_unless_rounding_makes_it_fit(llama, monkeypatch):
    use_backend(monkeypatch, free_bytes=int((llama / "model.safetensors").stat().st_size * 0.9))
    with pytest.raises(LoadError, match=r"needs .* is free.*--gptq-bits 4"):
        load(llama)
    assert load(llama, bits=4).info.bits == 4


def test_floats_narrow_to_16_bits_without_overflow():
    assert to_16_bits(torch.ones(2).bfloat16()).dtype == torch.bfloat16
    assert to_16_bits(torch.tensor([1.0, 65504.0])).dtype == torch.float16
    assert to_16_bits(torch.tensor([1.0, -7e4])).dtype == torch.bfloat16


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("group_size", [16, 24, 32, 128])
def test_a_matrix_takes_about_the_memory_that_was_foreseen(bits, group_size):
    op = linear_op(random_weight(64, 384, bits, group_size))
    taken = CpuBackend().compile([op], Limits(1, 0, 0)).weight_bytes
    assert taken <= matrix_bytes(64 * 384, bits, group_size, narrow=True) < 1.1 * taken
