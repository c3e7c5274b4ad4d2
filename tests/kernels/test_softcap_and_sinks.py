"""A soft cap and sinks mean what they do in transformers' Gemma 2 and gpt-oss."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.modules.quantize import interpreter
from tests.kernels.cases import relative_error
from tests.kernels.test_cpu_attention import attention_op

FAMILIES = {
    "gemma2": (modeling_gemma2, attention_op(softcap=2.0, window=40)),
    "gpt_oss": (
        modeling_gpt_oss,
        attention_op(sinks=torch.tensor([-3, 0, 1, 2, 4, 7]).bfloat16(), window=40),
    ),
}
CHUNKS = (33, 65, 1, 3, 1)


def in_transformers(modeling, op, qkv):
    heads = qkv.view(1, len(qkv), -1, op.head_dim).transpose(1, 2)
    visible = torch.ones(len(qkv), len(qkv)).tril().triu(1 - op.window)
    module = SimpleNamespace(num_key_value_groups=op.heads // op.kv_heads, sinks=op.sinks, training=False)
    result, _ = modeling.eager_attention_forward(
        module,
        *heads.split([op.heads, op.kv_heads, op.kv_heads], 1),
        visible.log(),
        scaling=op.scale,
        softcap=op.softcap,
    )
    return result.reshape(len(qkv), -1)


def error_against_transformers(backend, family, **changes):
    modeling, op = FAMILIES[family]
    qkv, results = torch.randn(sum(CHUNKS), op.qkv.width), []
    program = backend.compile([replace(op, **changes)], Limits(max(CHUNKS), len(qkv), 4))
    for chunk in qkv.split(CHUNKS):
        program.buffer(op.qkv)[: len(chunk)] = chunk
        program.run(Batch.of([Span([0] * len(chunk), sum(map(len, results)), [2, 0, 3, 1], len(chunk))]))
        results.append(program.buffer(op.out)[: len(chunk)].to("cpu", copy=True))
    return relative_error(torch.cat(results), in_transformers(modeling, op, qkv))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_matches_transformers_only_with_the_setting(family):
    assert error_against_transformers(ReferenceBackend(), family) < 1e-5
    assert error_against_transformers(ReferenceBackend(), family, softcap=None, sinks=None) > 0.1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cpu_matches_transformers(backend, family):
    assert error_against_transformers(backend, family) < 2e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_the_quantizer_matches_transformers(family):
    modeling, op = FAMILIES[family]
    windows = torch.randn(2, 50, op.qkv.width)
    expected = torch.stack([in_transformers(modeling, op, qkv) for qkv in windows])
    assert relative_error(interpreter.attend(op, windows), expected) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"softcap": 0.0}, "positive and finite, not 0.0"),
        ({"softcap": torch.nan}, "positive and finite, not nan"),
        ({"sinks": torch.zeros(2)}, r"\[2\] do not suit 6 heads"),
    ],
)
def test_a_setting_that_makes_no_sense_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        attention_op(**options)
