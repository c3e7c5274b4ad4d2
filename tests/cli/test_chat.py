"""`halfbyte chat`, in a real terminal and in a pipe."""

import asyncio
import io
import os
import pty
import re
import select
import signal
import subprocess
import sys

import psutil
import pytest

from halfbyte.modules.cli.main import main
from halfbyte.modules.cli.terminal.conversation import Conversation
from halfbyte.modules.engine.events import Delta, Finished, Started, Timings
from halfbyte.modules.engine.request import Message, Request
from tests.server_process import PATIENCE_SECONDS, SERVER


def pipe_in(monkeypatch, data):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.slow
def test_a_piped_message_gives_its_reply_alone(scripted_model, tmp_path, monkeypatch, capfd):
    pipe_in(monkeypatch, "two lines\r\nthat end in hello\r\n".encode("utf-16"))
    assert main(["chat", str(scripted_model), "--user-data-dir", str(tmp_path), "--max-tokens", "3"]) == 0
    out, err = capfd.readouterr()
    assert out == "Good **day** to\n" and "cut short by --max-tokens" in err and "tokens/s" not in err


@pytest.mark.parametrize(
    ("data", "words", "advice"),
    [
        (b" \n", ["m"], "pipe a message in"),
        (b"caf\xe9!", ["m"], "not UTF-8"),
        (b"hi", [""], "MODEL is empty"),
        (b"hi", ["m", "--temperature", "nan"], "temperature is nan"),
    ],
)
def test_a_mistake_is_named_before_anything_loads(data, words, advice, monkeypatch, capsys):
    pipe_in(monkeypatch, data)
    assert main(["chat", *words]) == 2
    assert advice in capsys.readouterr().err


@pytest.mark.slow
def test_a_conversation_in_a_terminal(scripted_model, tmp_path):
    ours, theirs = pty.openpty()
    words = *SERVER, "chat", scripted_model, "--user-data-dir", tmp_path, "--threads", "1"
    process = subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)

    def type_until(keys, *ends):
        os.write(ours, keys.encode())
        seen = rest = ""
        for end in ends:
            while end not in rest:
                assert select.select([ours], [], [], PATIENCE_SECONDS)[0], seen
                text = os.read(ours, 4096).decode(errors="replace")
                seen, rest = seen + text, rest + text
            rest = rest.partition(end)[2]
        return seen

    def say(keys):
        return type_until(keys, "tokens/s\r\n", "> ")

    try:
        type_until("", "/help lists", "> ")
        workers = psutil.Process(process.pid).children()
        type_until("/retry\n", "send a message first", "> ")
        assert "1 tokens in, 5 out" in (first := say("hello\n")) and "Good **day** to you." in first
        assert "9 tokens in" in say('"""\none\n/new two three hello\n"""\n')
        assert "9 tokens in" in say("/retry\n")
        type_until("/nonsense\n", "/exit", "> ")
        type_until("/new\n", "> ")
        type_until("forever\n", "forever forever")
        process.send_signal(signal.SIGINT)
        assert "cut short" not in (stopped := say("")) and re.search(r"(?<!\d)1 tokens in", stopped)
        assert "Good **day** to you." in say("hello\n")
        os.write(ours, b"\x04")
        assert process.wait(PATIENCE_SECONDS) == 0
        assert workers and not any(worker.is_running() for worker in workers)
    finally:
        process.kill()
        process.wait()
        os.close(ours)


class Thinker:
    def __init__(self):
        self.chats = []

    async def generate(self, request, stop):
        self.chats.append(request.prompt)
        yield Started("m", 1, 0, dropped_messages=2)
        yield Delta("", reasoning="Hm")
        yield Delta("\x1b[2J", reasoning=".")
        yield Delta("Yes")
        yield Finished("stop", Timings(0, 1, 1, 3, 1, 2))


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "\\x1b[2JYes\n"), (False, "\x1b[2JYes\n")])
def test_reasoning_stays_out_of_the_reply_and_no_reply_acts_on_a_terminal(
    is_terminal, shown, capsys, monkeypatch
):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    conversation = Conversation(engine := Thinker(), Request(""), "Be brief", is_interactive=False)
    asyncio.run(conversation.say("a"))
    assert capsys.readouterr() == (shown, "2 old messages were left out to fit the context\nHm.\n")
    asyncio.run(conversation.say("b"))
    reply = Message("assistant", "\x1b[2JYes", reasoning="Hm.")
    turns = Message("system", "Be brief"), Message("user", "a"), reply, Message("user", "b")
    assert engine.chats[-1].messages == turns
