"""An agent's long conversation, with a model that really thinks and calls."""

import pytest

from benchmarks.agents import FILES, PROTOCOLS, TOOL, TURNS, converse, least_reuse, most_recomputed
from benchmarks.scripted_agent import ANSWER, PASSWORD, THOUGHT, write_scripted_agent
from tests.server_process import ServerProcess

pytestmark = pytest.mark.slow

PAGE_TOKENS = 32


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    model = write_scripted_agent(tmp_path_factory.mktemp("agent") / "model", TOOL["name"], {"path": FILES[0]})
    with ServerProcess("--model", model, "--nowebui", "--threads", 1) as server:
        yield server.http


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_turn_reuses_its_prompt(http, protocol):
    turns = converse(http, protocol)
    assert [len(turn.call_ids) for turn in turns] == [1] * TURNS
    assert turns[0].reused_tokens < turns[0].prompt_tokens / 10
    assert least_reuse(turns) >= 0.95 and most_recomputed(turns) < PAGE_TOKENS


def test_the_scripted_model_answers_once_it_has_read_the_password(http):
    session = PROTOCOLS["Ollama"](http, "Be brief.")
    session.say("user", "Read it.")
    session.answer(*session.ask().call_ids, PASSWORD)
    session.ask()
    assert session.history[-1] == {"role": "assistant", "thinking": THOUGHT, "content": ANSWER}
