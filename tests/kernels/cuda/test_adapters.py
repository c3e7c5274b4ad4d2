"""Adapters on the CUDA kernels: beside the fused products and cuBLAS, and in replayed steps."""

import pytest
import torch

from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.reference import ReferenceBackend
from tests.kernels.adapter_cases import FORMS, adapted_rows, compiled, random_adapter, sited_linear
from tests.kernels.cases import relative_error

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("form", FORMS)
def test_rows_of_several_adapters_match_the_reference(any_gpu, form):
    op = sited_linear(form)
    first, second = (random_adapter(op, ranks) for ranks in ((4, 4, 4), (1, 0, 9)))
    programs = compiled(CudaBackend(any_gpu), op, 66), compiled(ReferenceBackend(), op, 66)
    # The second step replays the first one's graph on other rows, and the last goes through cuBLAS.
    for adapters in ([first, None, second], [second, first, first], [None] * 3, [None, second, first] * 22):
        x = torch.randn(len(adapters), 100)
        assert relative_error(*(adapted_rows(program, op, x, adapters) for program in programs)) < 3e-3
