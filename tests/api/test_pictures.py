"""How each protocol's pictures reach a request."""

import pytest

from halfbyte.modules.api.anthropic.bodies import MessagesBody
from halfbyte.modules.api.anthropic.conversation import Conversation as Messages
from halfbyte.modules.api.ollama.bodies import ChatBody as OllamaBody
from halfbyte.modules.api.openai.bodies import ChatBody
from halfbyte.modules.api.openai.responses.bodies import InputItem, ResponseBody
from halfbyte.modules.api.openai.responses.conversation import Conversation as Responses
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import Picture
from tests.photos import data_url, in_base64, saved

FILE = saved()


def openai(source, role="user"):
    parts = [{"type": "image_url", "image_url": {"url": source}}, {"type": "text", "text": "What?"}]
    return ChatBody.model_validate({"messages": [{"role": role, "content": parts}]}).chat(None)


def anthropic(source):
    parts = [
        {"type": "image", "source": {"type": "base64", "data": source}},
        {"type": "text", "text": "What?"},
    ]
    conversation = Messages(MessagesBody.model_validate({"messages": [{"role": "user", "content": parts}]}))
    conversation.refuse_new_attachment()
    return conversation.request(None).prompt


def responses(source):
    parts = [{"type": "input_image", "image_url": source}, {"type": "input_text", "text": "What?"}]
    item = InputItem.model_validate({"role": "user", "content": parts})
    conversation = Responses(ResponseBody.model_validate({"input": ""}), [item])
    conversation.history.refuse_new_attachment()
    return conversation.request(None).prompt


def ollama(source):
    return OllamaBody.model_validate(
        {"messages": [{"role": "user", "content": "What?", "images": [source]}]}
    )._prompt()


each_protocol = pytest.mark.parametrize("protocol", [openai, anthropic, responses, ollama])


@each_protocol
@pytest.mark.parametrize(
    "source",
    [data_url(FILE), in_base64(FILE), in_base64(FILE).rstrip("=").replace("A", "A\n").replace("/", "_")],
    ids=["URL", "bare", "wrapped"],
)
def test_a_picture_reaches_its_message(protocol, source):
    (message,) = protocol(source).messages
    assert (message.content, message.pictures) == ("What?", (Picture(FILE),))


@each_protocol
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("https://example.invalid/cat.png", "fetches no URL"),
        ("file:///home/ann/cat.png", "reads no path"),
        ("/home/ann/cat.png", "reads no path"),
        ("data:image/png;base64,é", "not valid base64"),
        (data_url(b"<svg/>"), "no PNG"),
    ],
)
def test_what_is_no_picture_is_refused_by_its_cause(protocol, source, words):
    with pytest.raises(RequestError, match=words):
        protocol(source)


def test_a_picture_keeps_its_place_among_texts():
    picture = {"type": "image_url", "image_url": data_url(FILE)}
    a, b, c = ({"type": "text", "text": text} for text in "abc")
    (message,) = (
        ChatBody.model_validate({"messages": [{"role": "user", "content": [a, b, picture, c, picture]}]})
        .chat(None)
        .messages
    )
    assert (message.content, [each.at for each in message.pictures]) == ("a\nbc", [3, 4])


@pytest.mark.parametrize("file", [FILE, b"<svg/>"], ids=["whole", "broken"])
def test_a_tools_picture_may_go_unseen(file):
    assert openai(data_url(file), "tool").pictures == [Picture(file, optional=True)]
