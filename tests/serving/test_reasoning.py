import pytest

from halfbyte.modules.serving.reasoning import split_reasoning


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("<think>\nhm\n</think>\n\nYes", ("hm", "Yes", False)),
        ("<think>hm", ("hm", "", True)),
        ("hm\n</think>\nYes", ("hm", "Yes", False)),
        ("Write <think>\n</think> tags", ("", "Write <think>\n</think> tags", False)),
    ],
)
def test_reasoning_is_told_from_the_answer(text, parts):
    split = split_reasoning(text)
    assert (split.reasoning, split.answer, split.thinking) == parts
