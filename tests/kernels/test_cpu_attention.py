from dataclasses import replace

import pytest
import torch

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import PAGE_TOKENS, Batch, Span, pages_for
from halfbyte.kernels.ops import Attention, Buffer, QueryGrowth, Rotary
from halfbyte.kernels.reference import ReferenceBackend
from tests.kernels.cases import random_norm, relative_error

LIMITS = Limits(max_rows=700, max_positions=600, pages=40)


def attention_op(heads=6, kv_heads=2, head_dim=32, **options):
    qkv, out = Buffer("qkv", (heads + 2 * kv_heads) * head_dim), Buffer("out", heads * head_dim)
    return Attention(qkv, out, heads, kv_heads, head_dim, head_dim**-0.5, **options)


def rotary(pairs, **options):
    return Rotary(tuple(10000 ** (-i / pairs) for i in range(pairs)), **options)


def attend(program, op, sequences, chunk):
    """Feeds every sequence `chunk` tokens a step, on shuffled pages. Gives each one's outputs."""
    free = torch.randperm(LIMITS.pages).tolist()
    pages = [[free.pop() for _ in range(pages_for(len(qkv)))] for qkv in sequences]
    outputs = [[] for _ in sequences]
    for start in range(0, max(map(len, sequences)), chunk):
        live = {i: qkv[start : start + chunk] for i, qkv in enumerate(sequences) if start < len(qkv)}
        sizes = [len(part) for part in live.values()]
        program.buffer(op.qkv)[: sum(sizes)] = torch.cat(list(live.values()))
        program.run(Batch.of([Span([0] * len(part), start, pages[i]) for i, part in live.items()]))
        for i, result in zip(live, program.buffer(op.out)[: sum(sizes)].split(sizes), strict=True):
            outputs[i].append(result.clone())
    return [torch.cat(parts) for parts in outputs]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": 2, "head_dim": 80, "rotary": rotary(10)},
        {"heads": 3, "kv_heads": 1, "head_dim": 6, "rotary": rotary(2, interleaved=True)},
        {"heads": 50, "kv_heads": 1, "head_dim": 8},
        {"heads": 2, "kv_heads": 1, "head_dim": 256},
        {"rotary": rotary(16, magnitude=1.2), "window": 40},
        {"window": 1},
        {"rotary": rotary(16), "query_norm": random_norm("rms", 32), "key_norm": random_norm("rms", 32)},
        {"softcap": 1.5, "window": 290},
        {"heads": 2, "kv_heads": 1, "head_dim": 512, "rotary": rotary(64)},
        {"value_norm": random_norm("rms", 32), "query_growth": QueryGrowth(0.3, 50)},
        {"sinks": torch.tensor([-torch.inf, -2, 0, 3, 6, 200]), "softcap": 50.0},
    ],
)
def test_attention_matches_the_reference(backend, options):
    op = attention_op(**options)
    sequences = [torch.randn(length, op.qkv.width) for length in (1, 33, 310)]
    expected = attend(ReferenceBackend().compile([op], LIMITS), op, sequences, 600)
    actual = attend(backend.compile([op], LIMITS), op, sequences, 103)
    assert relative_error(torch.cat(actual), torch.cat(expected)) < 2e-3


@pytest.mark.parametrize(
    "options",
    [
        {"head_dim": 6},
        {"head_dim": 7},
        {"head_dim": 80, "rotary": rotary(10)},
        {"head_dim": 256, "heads": 2, "window": 40, "key_norm": random_norm("rms", 256)},
    ],
)
def test_8_bit_pages_round_as_the_reference_does(backend, options):
    op, narrow = attention_op(**options), replace(LIMITS, kv_bits=8)
    sequences = [torch.randn(length, op.qkv.width) for length in (1, 290)]
    actual, expected, unrounded = (
        torch.cat(attend(one.compile([op], limits), op, sequences, 103))
        for one, limits in ((backend, narrow), (ReferenceBackend(), narrow), (ReferenceBackend(), LIMITS))
    )
    assert (actual - expected).norm() < 0.2 * (unrounded - expected).norm()
    assert relative_error(actual, unrounded) < 2e-2


@pytest.mark.parametrize("kv_bits", [8, 16])
@pytest.mark.parametrize("window", [None, 1500])
def test_a_long_context_is_bit_identical_however_its_stretches_are_shared_out(make_backend, kv_bits, window):
    """The last tokens straddle two stretches. On one thread, eight sequences leave each tile whole."""
    op, length, new = attention_op(2, 1, 8, window=window), 4100, 8
    pages, qkv = range(pages_for(length)), torch.randn(length, op.qkv.width) * 1.5
    limits = Limits(length, length, len(pages) + 7, kv_bits=kv_bits)

    def last_rows(backend, others):
        program = backend.compile([op], limits)
        program.buffer(op.qkv).copy_(qkv)
        starts = range(0, length - new - 31, PAGE_TOKENS)  # each page as a sequence, which spares attention
        program.run(Batch.of([Span([0] * PAGE_TOKENS, 0, [start // PAGE_TOKENS]) for start in starts]))
        done = len(starts) * PAGE_TOKENS
        for first, end in ((done, length - new), (length - new, length)):
            program.buffer(op.qkv)[: end - first] = qkv[first:end]
            company = [Span([0], 0, [len(pages) + i]) for i in range(others)]
            program.run(Batch.of([Span([0] * (end - first), first, pages), *company]))
        return program.buffer(op.out)[:new].clone()

    whole = last_rows(make_backend(threads=1), others=7)
    assert torch.equal(last_rows(make_backend(threads=3), others=0), whole)
    assert relative_error(whole, last_rows(ReferenceBackend(), others=0)) < 2e-3


@pytest.mark.parametrize("kv_bits", [8, 16])
@pytest.mark.parametrize("size", [0, 1e-4, 1e4])
def test_equal_scores_and_values_do_not_overflow(backend, kv_bits, size):
    op = attention_op(1, 1, 512)
    program = backend.compile([op], replace(LIMITS, kv_bits=kv_bits))
    [result] = attend(program, op, [torch.full((260, op.qkv.width), float(size))], 260)
    torch.testing.assert_close(result, torch.full_like(result, size), rtol=1e-2, atol=0)


@pytest.mark.parametrize(
    ("options", "kv_bits"),
    [({}, 16), ({"window": 270}, 8), ({"softcap": 4.0, "sinks": torch.arange(6.0)}, 16)],
)
def test_a_row_is_bit_identical_in_any_chunk_batch_and_team(make_backend, options, kv_bits):
    op, limits = attention_op(rotary=rotary(16), **options), replace(LIMITS, kv_bits=kv_bits)
    qkv, other = torch.randn(560, op.qkv.width) * 2, torch.randn(90, op.qkv.width)
    [whole] = attend(make_backend(threads=1).compile([op], limits), op, [qkv], 600)
    for threads, chunk in [(2, 1), (3, 5), (1, 77)]:
        program = make_backend(threads=threads).compile([op], limits)
        assert torch.equal(attend(program, op, [other, qkv], chunk)[1], whole)


@pytest.mark.parametrize("softcap", [None, 4.0])
def test_what_an_earlier_sequence_left_in_a_page_is_never_read(backend, softcap):
    op = attention_op(softcap=softcap)
    program, qkv = backend.compile([op], LIMITS), torch.randn(45, op.qkv.width)
    [fresh] = attend(program, op, [qkv], 7)
    attend(program, op, [torch.full((320, op.qkv.width), torch.nan)] * 4, 160)
    assert torch.equal(attend(program, op, [qkv], 7)[0], fresh)


@pytest.mark.parametrize("column", [32, 64])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 3e19])
def test_a_broken_key_or_value_spoils_only_the_rows_that_see_it(backend, column, bad):
    op = attention_op(1, 1, 32)
    qkv = torch.randn(60, op.qkv.width)
    [clean] = attend(backend.compile([op], LIMITS), op, [qkv], 60)
    qkv[58, column] = bad
    [result] = attend(backend.compile([op], LIMITS), op, [qkv], 60)
    assert torch.equal(result[:58], clean[:58])
    assert result[58:].isnan().all()


def test_keys_and_values_beyond_float16_stay_finite(backend):
    op = replace(attention_op(), scale=1.0)
    [result] = attend(backend.compile([op], LIMITS), op, [torch.randn(9, op.qkv.width) * 1e6], 9)
    assert result.isfinite().all()


@pytest.mark.parametrize(
    ("span", "message"),
    [
        (Span([0], 600, range(19)), "past the context"),
        (Span([0], -1, [0]), "past the context"),
        (Span([0], 32, [0]), "too few KV pages"),
        (Span([0], 0, [40]), "no such KV page"),
        (Span([0], 0, [-1]), "no such KV page"),
        (Span([0] * 701, 0, range(22)), "too many rows"),
        (Span([0], 0, [0], outputs=2), "output rows"),
        (Span([], 0, [0], outputs=0), "no tokens"),
    ],
)
def test_a_batch_outside_the_limits_is_refused(backend, span, message):
    with pytest.raises(ValueError, match=message):
        backend.compile([attention_op()], LIMITS).run(Batch.of([span]))


@pytest.mark.parametrize("window", [None, 40])
def test_borrowed_pages_match_the_reference(backend, window):
    lender, between = attention_op(window=window, lends="first"), attention_op(window=window, head_dim=8)
    between = replace(between, qkv=Buffer("between", between.qkv.width))
    borrower = attention_op(window=window, borrows="first", rotary=rotary(16))
    borrower = replace(borrower, qkv=lender.out, out=Buffer("last", lender.out.width))
    sequences, results = [torch.randn(length, lender.qkv.width) for length in (5, 90)], []
    for one in (backend, ReferenceBackend()):
        program = one.compile([lender, between, borrower], LIMITS)
        program.buffer(between.qkv).fill_(1)
        results.append(torch.cat(attend(program, replace(lender, out=borrower.out), sequences, 37)))
    assert relative_error(*results) < 2e-3
    with pytest.raises(ValueError, match="lends"):
        backend.compile([borrower], LIMITS)
    with pytest.raises(ValueError, match="another window"):
        backend.compile([lender, replace(borrower, window=7)], LIMITS)


@pytest.mark.parametrize(
    ("window", "chunk", "behind"), [(40, 1, 4), (33, 29, -7), (64, 32, 10**6), (1, 50, 4)]
)
def test_a_window_needs_only_the_pages_that_it_sees(backend, window, chunk, behind):
    """Four pages take turns, beside a layer with no window. Page 4 is full of NaNs."""
    op = attention_op(window=window, rotary=rotary(16))
    full, qkv = replace(op, window=None, qkv=Buffer("other", op.qkv.width)), torch.randn(300, op.qkv.width)
    [expected] = attend(backend.compile([op], LIMITS), op, [qkv], 300)
    program = backend.compile([full, op], replace(LIMITS, window_pages=5))
    program.buffer(op.qkv).fill_(torch.nan)
    program.buffer(full.qkv).fill_(torch.nan)
    program.run(Batch.of([Span([0] * 160, 0, range(5))]))
    for start in range(0, 300, chunk):
        rows, first_seen = qkv[start : start + chunk], (start + 1 - window) // PAGE_TOKENS
        pages = [index % 4 if index >= first_seen else behind for index in range(10)]
        program.buffer(op.qkv)[: len(rows)] = rows
        program.run(Batch.of([Span([0] * len(rows), start, range(30, 40), window_pages=pages)]))
        assert torch.equal(program.buffer(op.out)[: len(rows)], expected[start : start + chunk])


@pytest.mark.parametrize("pages", [[0, 5], [5, 0], [0, -1]])
def test_a_page_past_those_for_windows_is_refused(backend, pages):
    program = backend.compile(
        [attention_op(window=8), attention_op(window=2)], replace(LIMITS, window_pages=5)
    )
    with pytest.raises(ValueError, match="no such KV page of a window"):
        program.run(Batch.of([Span([0], 38, [6, 7], window_pages=pages)]))
