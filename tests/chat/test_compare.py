import pytest

from halfbyte.modules.chat.compare import first_divergence
from halfbyte.modules.chat.token_probabilities import TokenChoice


@pytest.mark.parametrize(
    ("first", "second", "places"),
    [
        ("a| b| c", "a| b| d", (2, 2)),
        ("a|b| cat", "ab| c|ow", (2, 2)),  # two vocabularies
        ("a| b|", "a| b| c", (2, 2)),  # one ends
        ("a| b", "a| b| c", None),  # one is still being written
        ("a| b|", "a| b|", None),
    ],
)
def test_where_two_replies_part(first, second, places):
    replies = [[TokenChoice(text, 1.0) for text in reply.split("|")] for reply in (first, second)]
    assert first_divergence(*replies) == places
