from dataclasses import replace

import pytest
import torch

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.errors import BackendError
from halfbyte.kernels.ops import Buffer, QueryGrowth
from halfbyte.kernels.reference import ReferenceBackend
from tests.kernels.cases import random_norm, relative_error
from tests.kernels.test_cpu_attention import attention_op, rotary
from tests.kernels.test_softcap_and_sinks import FAMILIES, error_against_transformers

LIMITS = Limits(max_rows=700, max_positions=2200, pages=90)
PAGES = [range(0, 70), range(89, 79, -1), range(70, 80)]

# The new tokens of three sequences in each step: prompts, chunks after a cache, short spans and mixtures, and
# decode steps whose graph is replayed with fewer rows and with other sequences.
STEPS = [(140, 1, 0), (1, 40, 0), (17, 16, 1), (1, 1, 2), (1, 1, 1), (0, 3, 1), (1, 0, 0), (0, 0, 1)]


def attend(backend, op, steps, size=1.0, limits=LIMITS):
    program, cached, outputs = backend.compile([op], limits), [0] * len(PAGES), []
    generator = torch.Generator().manual_seed(1)
    for counts in steps:
        rows = sum(counts)
        program.buffer(op.qkv)[:rows] = torch.randn(rows, op.qkv.width, generator=generator) * size
        spans = [Span([0] * count, cached[i], PAGES[i], count) for i, count in enumerate(counts) if count]
        program.run(Batch.of(spans))
        outputs.append(program.buffer(op.out)[:rows].to("cpu", copy=True))
        cached = [before + count for before, count in zip(cached, counts, strict=False)]
    return outputs


def largest_error(gpu, op, steps, limits=LIMITS):
    backends = CudaBackend(gpu), ReferenceBackend()
    pairs = zip(*(attend(backend, op, steps, limits=limits) for backend in backends), strict=True)
    return torch.tensor([relative_error(actual, expected) for actual, expected in pairs]).max()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": 2, "head_dim": 128, "rotary": rotary(64)},
        {"heads": 2, "head_dim": 100, "rotary": rotary(10)},
        {"heads": 3, "kv_heads": 1, "head_dim": 6, "rotary": rotary(2, interleaved=True)},
        {"heads": 14, "kv_heads": 2, "head_dim": 8},
        {"heads": 4, "kv_heads": 1, "head_dim": 256},
        {"rotary": rotary(16, magnitude=1.2), "window": 70},
        {"window": 1},
        {"rotary": rotary(16), "query_norm": random_norm("rms", 32), "key_norm": random_norm("layer", 32)},
        {"heads": 2, "kv_heads": 1, "head_dim": 512, "rotary": rotary(64), "window": 100, "softcap": 3.0},
        {"heads": 1, "kv_heads": 1, "head_dim": 259, "sinks": torch.tensor([2.0])},
        {"softcap": 50.0, "sinks": torch.tensor([-torch.inf, -2, 0, 3, 6, 200])},
    ],
)
@pytest.mark.slow
def test_attention_matches_the_reference(any_gpu, options):
    assert largest_error(any_gpu, attention_op(**options), STEPS) < 3e-3


def test_a_norm_on_values_and_queries_that_grow(any_gpu):
    norm, growth = random_norm("layer", 32), QueryGrowth(0.7, 6)
    op = attention_op(heads=2, kv_heads=1, rotary=rotary(8), value_norm=norm, query_growth=growth)
    assert largest_error(any_gpu, op, [(20, 5), (3, 2), (1, 1)]) < 3e-3


def borrower_of(lender, **options):
    queries, out = (Buffer(name, 3 * lender.kv_heads * lender.head_dim) for name in ("queries", "borrowed"))
    options = {"heads": 3 * lender.kv_heads, "lends": None, "borrows": lender.lends, **options}
    return replace(lender, qkv=queries, out=out, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kv_bits", [16, 8])
def test_windows_reuse_their_own_few_pages_beside_full_attention_and_lend_them(any_gpu, kv_bits):
    """The entries behind the window name page 3, which nothing writes: emulated, it holds NaNs."""
    full = attention_op(heads=2, kv_heads=2, head_dim=12, rotary=rotary(4), lends="full")
    window = replace(attention_op(heads=2, kv_heads=1, head_dim=16), window=20, lends="window")
    ops = [full, window, borrower_of(full), borrower_of(window)]
    limits = Limits(40, 200, 7, window_pages=4, kv_bits=kv_bits)
    programs = [backend.compile(ops, limits) for backend in (CudaBackend(any_gpu), ReferenceBackend())]
    cached = 0
    for count in (40, 33, 1, 1, 16, 39, 1, 17, 1):
        seen = max(0, cached + 1 - window.window) // 32
        ring = [page % 3 if page >= seen else 3 for page in range(7)]
        batch = Batch.of([Span([0] * count, cached, range(6, -1, -1), count, ring)])
        inputs = {op.qkv: torch.randn(count, op.qkv.width) for op in ops}
        for program in programs:
            for buffer, values in inputs.items():
                program.buffer(buffer)[:count] = values
            program.run(batch)
        for op in ops:
            assert relative_error(*(program.buffer(op.out)[:count].cpu() for program in programs)) < 3e-3
        cached += count
    for span in (Span([0], 0, [6], window_pages=[4]), Span([0], 0, [7], window_pages=[0])):
        with pytest.raises(ValueError, match="no such KV page"):
            programs[0].run(Batch.of([span]))


@pytest.mark.parametrize("change", [{"borrows": "other"}, {"window": 5}, {"kv_heads": 1}])
def test_borrowing_pages_that_nothing_lends_is_refused(gpu, change):
    lender = attention_op(lends="pages")
    with pytest.raises(ValueError, match="no earlier attention"):
        CudaBackend(gpu).compile([lender, borrower_of(lender, **change)], LIMITS)


@pytest.mark.slow
def test_one_graph_serves_a_short_and_a_long_sequence(gpu):
    op = attention_op(heads=1, kv_heads=1, head_dim=64, rotary=rotary(32))
    assert largest_error(gpu, op, [(1,), (700,), (1,), (700,), (700,), (1,)]) < 3e-3


@pytest.mark.parametrize("window", [None, 33, 64])
@pytest.mark.slow
def test_prompts_of_awkward_lengths_share_one_launch(any_gpu, window):
    op = attention_op(heads=3, kv_heads=1, head_dim=16, window=window)
    assert largest_error(any_gpu, op, [(17, 33, 65), (65, 17, 33), (64, 63, 5), (33, 129, 17)]) < 3e-3


def test_a_span_that_crosses_a_split_appends_each_of_its_tokens(any_gpu):
    op = attention_op(heads=10, kv_heads=2, head_dim=16, rotary=rotary(8))
    assert largest_error(any_gpu, op, [(57, 120), (16, 9), (1, 1), (20, 20)]) < 3e-3


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_a_soft_cap_and_sinks_match_transformers(any_gpu, family):
    assert error_against_transformers(CudaBackend(any_gpu), family) < 3e-3


@pytest.mark.parametrize("softcap", [None, 50.0])
def test_keys_and_values_beyond_float16_saturate(gpu, softcap):
    op = attention_op(softcap=softcap)
    assert torch.cat(attend(CudaBackend(gpu), op, [(20,), (1,)], size=1e6)).isfinite().all()


def test_a_head_that_is_too_wide_is_refused(gpu):
    with pytest.raises(BackendError, match=r"up to 512 dimensions, not 520.*--kernels reference"):
        CudaBackend(gpu).compile([attention_op(head_dim=520)], LIMITS)


@pytest.mark.parametrize(
    ("span", "message"),
    [
        (Span([0], 2200, range(70)), "past the context"),
        (Span([0], -1, [0]), "past the context"),
        (Span([0], 32, [0]), "too few KV pages"),
        (Span([0], 0, [90]), "no such KV page"),
        (Span([0], 0, [-1]), "no such KV page"),
        (Span([0] * 701, 0, range(22)), "too many rows"),
        (Span([0], 0, [0], outputs=2), "output rows"),
        (Span([], 0, [0], outputs=0), "no tokens"),
    ],
)
def test_a_batch_outside_the_limits_never_reaches_the_card(gpu, span, message):
    with pytest.raises(ValueError, match=message):
        CudaBackend(gpu).compile([attention_op()], LIMITS).run(Batch.of([span]))


def test_positions_that_skip_are_refused(gpu):
    batch = Batch.of([Span([0], 9, [1]), Span([0] * 3, 0, [0])])
    batch.positions[-1] += 1
    with pytest.raises(ValueError, match="not consecutive"):
        CudaBackend(gpu).compile([attention_op()], LIMITS).run(batch)
