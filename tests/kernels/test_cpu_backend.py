import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.choice import choose_backend
from halfbyte.kernels.errors import BackendError
from halfbyte.kernels.host import available_memory, default_threads
from halfbyte.kernels.ops import Attention, Buffer, Convolve, KeepOutputRows, Lookup, Multiply, Scale
from halfbyte.kernels.reference import ReferenceBackend
from tests.kernels.cases import linear_op, random_weight, run_rows


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_lookups_add_up_and_output_rows_are_kept(backend, dtype):
    out = Buffer("out", 9)
    tokens, positions = (torch.randn(7, 9) * torch.logspace(-7, 1, 9)).to(dtype), torch.randn(6, 9).to(dtype)
    ops = [Lookup(out, tokens), Lookup(out, positions, by_position=True), KeepOutputRows((out,))]
    program = backend.compile(ops, Limits(8, 6, 0))
    program.run(Batch.of([Span([6, 2, 3], 3, [], 2), Span([1], 0, [], 0), Span([0, 4], 0, [], 1)]))
    assert torch.equal(program.buffer(out)[:3], tokens[[2, 3, 4]].float() + positions[[4, 5, 1]].float())
    for span, message in [(Span([7], 0, []), "vocabulary"), (Span([0], 6, []), "position")]:
        with pytest.raises(ValueError, match=message):
            program.run(Batch.of([span]))


@pytest.mark.parametrize("width", [5, 8300])
def test_scales_and_factors_match_the_reference(backend, width):
    out, wide, single = Buffer("out", width), Buffer("wide", width + 9), Buffer("single", 1)
    values = {buffer: 10 * torch.randn(3, buffer.width) for buffer in (out, wide, single)}
    for op in (
        Scale(out, -0.3),
        Scale(out, 5.0, cap=30.0),
        *(Multiply(out, wide, 7, sigmoid) for sigmoid in (False, True)),
        *(Multiply(out, single, 0, sigmoid) for sigmoid in (False, True)),
    ):
        programs = [one.compile([op], Limits(3, 0, 0)) for one in (backend, ReferenceBackend())]
        for program in programs:
            for buffer, rows in values.items():
                program.buffer(buffer).copy_(rows)
            program.run(Batch.of_rows(3))
        torch.testing.assert_close(*(program.buffer(out) for program in programs), rtol=1e-5, atol=1e-5)


def test_pages_and_slots_take_no_memory_until_they_are_used():
    qkv, out = Buffer("qkv", 768), Buffer("out", 256)
    ops = [Attention(qkv, out, 2, 2, 128, 1.0, window=window) for window in (None, 8)]
    limits = Limits(1, 32, pages=2**15, window_pages=2**15, slots=2**19)  # a GiB or more of each
    program = choose_backend("cpu", 1).compile([*ops, Convolve(qkv, out, torch.ones(256, 3))], limits)
    before = psutil.Process().memory_info().rss
    program.run(Batch.of([Span([0], 0, [2**15 - 1], window_pages=[2**14], slot=2**19 - 1)]))
    assert psutil.Process().memory_info().rss - before < 2**26


def test_programs_share_an_oversubscribed_team(make_backend):
    backend, op, x = make_backend(threads=7), linear_op(random_weight(640, 64)), torch.randn(20, 64)
    expected = run_rows(make_backend(threads=1), op, x)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: torch.equal(run_rows(backend, op, x), expected), range(100)))


def test_the_environment_forces_an_instruction_set(monkeypatch):
    monkeypatch.setenv("HALFBYTE_CPU_ISA", "portable")
    assert choose_backend("cpu", 2).description == "cpu (portable, 2 threads)"
    monkeypatch.setenv("HALFBYTE_CPU_ISA", "mmx")
    with pytest.raises(BackendError, match=r"'mmx'.*portable"):
        choose_backend("auto", cpu_only=True)


def test_a_missing_extension_is_announced_or_refused(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "halfbyte.kernels.cpu._native", None)
    assert choose_backend("auto", cpu_only=True).name == "reference"
    assert "many times slower" in caplog.text
    with pytest.raises(BackendError, match="compiler"):
        choose_backend("cpu")


def test_a_containers_limits_bound_threads_and_memory(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert default_threads(tmp_path) == default_threads(tmp_path / "absent")
    assert available_memory(tmp_path) > 0
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert (default_threads(tmp_path), available_memory(tmp_path)) == (1, 0)
