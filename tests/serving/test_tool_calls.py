from hypothesis import given
from hypothesis import strategies as st

from halfbyte.modules.serving.tool_calls import ToolCallParser
from tests.serving.replies import REPLIES


@given(reply=st.sampled_from(REPLIES), cuts=st.lists(st.integers(0, 80)))
def test_calls_are_found_wherever_the_stream_is_cut(reply, cuts):
    text, content, calls = reply
    parser, cuts = ToolCallParser({"now"}), sorted(cuts)
    sent = "".join(parser.add(text[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True))
    rest, found = parser.finish()
    assert (sent + rest, [(call.name, call.arguments) for call in found]) == (content, calls)
