import pytest

from halfbyte.kernels.cuda import CudaBackend
from tests.engine.test_pictures import error_against_transformers
from tests.kernels.test_cpu_pictures import OPTIONS, attention_error, check_pasting, check_refusals
from tests.tiny_seers import build_seer


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS)
def test_attention_over_pictures_matches_the_reference(gpu, options):
    assert attention_error(CudaBackend(gpu), {"heads": 2, "kv_heads": 1, **options}) < 3e-3


def test_the_first_level_replaces_rows_and_later_ones_are_added(gpu):
    check_pasting(CudaBackend(gpu))


def test_rows_outside_the_batch_are_refused(gpu):
    check_refusals(CudaBackend(gpu))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl"])
def test_a_reply_about_pictures_has_transformers_logits(gpu, load_on, tmp_path, model_type):
    folder = build_seer(tmp_path, model_type)
    assert error_against_transformers(folder, load_on(CudaBackend(gpu), folder)) < 0.01
