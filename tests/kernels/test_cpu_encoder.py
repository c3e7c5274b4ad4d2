"""What embedders add to the CPU kernels: attention both ways, and floats multiplied in half precision."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.ops import Buffer, EncoderAttention
from halfbyte.kernels.reference import ReferenceBackend
from tests.kernels.cases import linear_op, random_norm, random_weight, relative_error, run_rows

HEADS = 2
LENGTHS = (1, 7, 16, 33, 260)


def attended(backend, texts):
    width, rows = texts[0].shape[1], sum(map(len, texts))
    op = EncoderAttention(Buffer("qkv", width), Buffer("out", width // 3), HEADS, 0.3)
    program = backend.compile([op], Limits(rows, rows, 0))
    program.buffer(op.qkv)[:rows] = torch.cat(texts)
    program.run(Batch.of([Span([0] * len(text), 0, [], len(text)) for text in texts]))
    return program.buffer(op.out)[:rows].float().cpu()


def attended_in_torch(texts):
    heads = (text.unflatten(1, (3, HEADS, -1)).permute(1, 2, 0, 3) for text in texts)
    return torch.cat(
        [scaled_dot_product_attention(*qkv, scale=0.3).transpose(0, 1).flatten(1) for qkv in heads]
    )


def test_the_reference_attends_as_torch_does():
    texts = [torch.randn(length, 3 * HEADS * 8) for length in LENGTHS]
    assert relative_error(attended(ReferenceBackend(), texts), attended_in_torch(texts)) < 1e-5


@pytest.mark.parametrize(("head_dim", "spread"), [(13, 1), (32, 8)])
def test_a_text_attends_to_all_of_itself_whatever_its_company(backend, make_backend, head_dim, spread):
    texts = [spread * torch.randn(length, 3 * HEADS * head_dim) for length in LENGTHS]
    together, alone = attended(backend, texts), make_backend(threads=1)
    assert relative_error(together, attended_in_torch(texts)) < 1e-4
    assert torch.equal(together, torch.cat([attended(alone, [text]) for text in texts]))


@pytest.mark.parametrize(("rows", "inputs"), [(1, 1), (3, 37), (101, 96), (7, 1538)])
@pytest.mark.parametrize(
    "options", [{}, {"bias": True, "accumulate": True}, {"activation": "silu", "gated": True}], ids=str
)
def test_half_precision_is_close_whatever_the_company(backend, rows, inputs, options):
    parts = random_weight(21, inputs, 16).float(), random_weight(21, inputs, 16).bfloat16()
    op = linear_op(*parts, norm=random_norm("rms", inputs), half_precision=True, **options)
    x = torch.randn(rows, inputs)
    together = run_rows(backend, op, x)
    assert relative_error(together, run_rows(ReferenceBackend(), op, x)) < 1e-3
    assert torch.equal(together[-1:], run_rows(backend, op, x[-1:]))


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_half_precision_does_not_overflow_on_rows_that_match_the_weights(backend, scale):
    weight = torch.cat([torch.ones(1, 4096), torch.randn(2, 4096), torch.eye(2, 4096), torch.zeros(1, 4096)])
    x = scale * torch.cat([weight, -weight])
    result = run_rows(backend, linear_op(weight, half_precision=True), x)
    lengths = x.norm(dim=1)[:, None] * weight.norm(dim=1)
    assert ((result - x @ weight.T).abs() <= 2e-3 * lengths).all()


def test_half_precision_passes_on_a_nan(backend):
    x = torch.randn(2, 64)
    x[0, 5] = torch.nan
    result = run_rows(backend, linear_op(random_weight(8, 64, 16), half_precision=True), x)
    assert result[0].isnan().all() and result[1].isfinite().all()
