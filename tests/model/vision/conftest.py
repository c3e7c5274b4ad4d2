from functools import cache

import pytest

from tests.tiny_models import GEMMA4_SHARED_KV, logit_error
from tests.tiny_seers import build_seer, picture, reference_rows

TOKENS = 392  # the converter cuts one table to the tokenizer, and leaves the other
SMALL_GEMMA4 = {
    **GEMMA4_SHARED_KV,
    "use_bidirectional_attention": None,
    "vocab_size": TOKENS,
    "vocab_size_per_layer_input": TOKENS,
}
USUAL_GEMMA3 = {"query_pre_attn_scalar": 32, "layer_types": ["sliding_attention"] * 2}  # a GGUF has neither
CASES = {
    "idefics3": ("idefics3", {}),
    "smolvlm": ("smolvlm", {}),
    "gemma3": ("gemma3", {"text": USUAL_GEMMA3}),
    "gemma4": ("gemma4", {"vision": {"standardize": True}}),
    "gemma4-small": ("gemma4", {"vision": {"use_clipped_linears": True}, "text": SMALL_GEMMA4}),
    "gemma4_unified": ("gemma4_unified", {}),
    "qwen3_vl": ("qwen3_vl", {}),
    "qwen3_5": ("qwen3_5", {}),
}
SIZES = ((150, 70), (41, 67))


@pytest.fixture(scope="session")
def seer(tmp_path_factory):
    """Gives a case's folder."""
    root = tmp_path_factory.mktemp("seers")
    return cache(lambda case: build_seer(root / case, CASES[case][0], **CASES[case][1]))


@cache
def expected_of(folder, size):
    return reference_rows(folder, picture(*size))


def assert_sees_as(tower, folder, tolerance):
    """As transformers does with that folder."""
    before, after = (
        tower.decoder.tokenizer.encode(text, add_bos=False) for text in tower.text_form.split(tower.marker)
    )
    for size in SIZES:
        tokens, rows, deepstack = expected_of(folder, size)
        view = tower.view(picture(*size))
        assert [*before, *view.tokens, *after] == tokens
        assert len({view.tokens[row] for row in view.rows}) == 1
        encoded = tower.encode(view)
        for ours, theirs in zip([encoded.rows, *encoded.deepstack], [rows, *deepstack], strict=True):
            assert ours.shape == theirs.shape == (len(view.rows), 128)
            assert logit_error(ours, theirs) < tolerance
