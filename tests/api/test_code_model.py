"""A model that fills in the middle and thinks, through llama.cpp's and Ollama's routes."""

import shutil

import ollama
import pytest
from langchain_ollama import ChatOllama

from tests.api.test_llama_cpp import GREEDY, complete, parts_of
from tests.api.test_ollama import HI, prompt_of, saying
from tests.engine.reply.templates import HERMES
from tests.server_process import ServerProcess

pytestmark = pytest.mark.slow

MARKS = {"<|im_start|>": "<|fim_prefix|>", "<|im_end|>": "<|fim_suffix|>", "<unk>": "<|fim_middle|>"}


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    coder = shutil.copytree(folder, tmp_path_factory.mktemp("code") / "coder")
    for path in coder.glob("tokenizer*.json"):
        text = path.read_text()
        for old, new in MARKS.items():
            text = text.replace(old, new)
        path.write_text(text)
    (coder / "chat_template.jinja").write_text(HERMES)
    with ServerProcess("--model", coder, "--kernels", "reference", "--threads", 1, "--nowebui") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def sdk(server):
    with ollama.Client(server.url, trust_env=False) as client:
        yield client


def test_the_middle_is_filled_in_both_protocols(server, sdk):
    gap = GREEDY | {"input_prefix": "a = ", "input_suffix": "\nb", "prompt": ""}
    laid_out = "<|fim_prefix|>a = <|fim_suffix|>\nb<|fim_middle|>"
    reply = server.http.post("/infill", json=gap).json()
    assert reply["prompt"] == f"<s>{laid_out}"
    bans = [[mark, False] for mark in MARKS.values()]  # they end a middle, so ignore_eos bans them there
    assert reply["content"] == complete(server, prompt=laid_out, logit_bias=bans)["content"] != ""
    options = {"temperature": 0, "num_predict": 8, "min_tokens": 8}
    assert sdk.generate("coder", "a = ", "\nb", options=options).response == reply["content"]

    gap |= {"prompt": "1 +", "input_extra": [{"filename": "c.py", "text": "c = 3"}], "stream": True}
    prompt = parts_of(server.http.post("/infill", json=gap))[-1]["prompt"]
    assert prompt.startswith("<s>c.py\nc = 3") and prompt.endswith(f"{laid_out}1 +")


def test_clients_are_told_what_it_can_do(sdk):
    shown = sdk.show("coder")
    assert shown.capabilities == ["completion", "tools", "thinking", "insert"]
    assert ".Suffix" in shown.template


def test_a_thought_comes_apart_goes_back_and_can_be_switched_off(server, sdk):
    options = saying("<think>\nThe moon is full.\n</think>\n\nAt noon.") | {"seed": 1}
    whole = sdk.chat("coder", HI, think=True, options=options).message
    assert (whole.thinking, whole.content) == ("The moon is full.", "At noon.")
    parts = list(sdk.generate("coder", "Hi", think=True, options=options, stream=True))
    assert "".join(part.thinking or "" for part in parts) == whole.thinking
    assert "".join(part.response for part in parts) == whole.content
    model = ChatOllama(model="coder", reasoning=True, base_url=server.url, client_kwargs={"trust_env": False})
    assert model.invoke("Hi", options=options).additional_kwargs["reasoning_content"] == whole.thinking
    assert whole.thinking in prompt_of(server, "chat", messages=[*HI, whole.model_dump(), *HI])
    assert prompt_of(server, "chat", messages=HI, think=False).endswith("<think>\n\n</think>\n\n")
