"""A GGUF alone in a folder, served to the `openai` client."""

import json
from itertools import pairwise

import numpy as np
import pytest
from openai import OpenAI

from tests.gguf_writer import tiny_llama
from tests.server_process import ServerProcess

pytestmark = pytest.mark.slow

WIDTH = 64
# From the newline that ends ChatML's prompt. The llama is four tokens, and "the" follows the end of the turn.
SCRIPT = ["<0x0A>", "▁hello", *(f"<0x{byte:02X}>" for byte in "🦙".encode()), "<|im_end|>", "▁the", "▁the"]
QUESTION = {"model": "any", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 200}


def scripted_gguf(path):
    """It has no template, its EOS does not end a turn, and only its top-k of 1 keeps it to its script."""
    contents = tiny_llama(width=WIDTH, chat_template=None)
    contents.metadata["general.sampling.top_k"] = 1
    tokens = contents.metadata["tokenizer.ggml.tokens"]
    table, head = np.zeros((2, len(tokens), WIDTH), np.float32)
    for column, (token, successor) in enumerate(pairwise(SCRIPT)):
        table[tokens.index(token), column], head[tokens.index(successor), column] = 1, 0.1
    silent = np.zeros((WIDTH, WIDTH))
    matrices = {"token_embd": table, "output": head, "blk.0.attn_output": silent, "blk.0.ffn_down": silent}
    contents.tensors |= {f"{name}.weight": values.astype(np.float16) for name, values in matrices.items()}
    return contents.write(path)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = scripted_gguf(tmp_path_factory.mktemp("alone") / "scripted.gguf")
    with ServerProcess("--model", path, "--nowebui", "--threads", 1) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def chat(server):
    with OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client.chat.completions


def test_it_chats_and_stops_at_the_end_of_its_turn(server, chat):
    reply = chat.create(**QUESTION, logprobs=True)
    choice = reply.choices[0]
    assert (choice.message.content.strip(), choice.finish_reason) == ("hello🦙", "stop")
    assert reply.usage.completion_tokens == 6
    assert bytes(byte for token in choice.logprobs.content[:5] for byte in token.bytes) == " hello🦙".encode()
    assert "using the built-in one for ChatML" in server.log


def test_a_stream_holds_back_part_of_a_character(chat):
    pieces = [chunk.choices[0].delta.content for chunk in chat.create(**QUESTION, stream=True)]
    assert "".join(filter(None, pieces)).strip() == "hello🦙"


def test_a_request_overrides_the_files_sampling_default(server, chat):
    reply = chat.create(**QUESTION, seed=1, extra_body={"top_k": 0})
    assert "hello🦙" not in reply.choices[0].message.content
    assert "sampling defaults: top_k 1" in server.log


def test_a_schema_is_followed(chat):
    reply = chat.create(**QUESTION, extra_body={"json_schema": {"const": {"é": "the world"}}})
    assert json.loads(reply.choices[0].message.content) == {"é": "the world"}
