import pytest

from halfbyte.kernels.cuda import CudaBackend
from tests.kernels.test_cpu_transfer import VARIANTS, check_transfer


@pytest.mark.slow
@pytest.mark.parametrize("limits", VARIANTS)
def test_a_program_goes_on_from_another(gpu, limits):
    check_transfer(CudaBackend(gpu), limits)
