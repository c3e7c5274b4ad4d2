"""Every template lays out an agent's conversation, and what it writes is read back."""

import os

import pytest

from benchmarks.peer import source_folder
from benchmarks.programs import CACHE
from halfbyte.modules.engine.errors import RequestError
from tests.engine.reply import contract, templates
from tests.engine.reply.chats import ASKED, prompt_of
from tests.engine.reply.vocabularies import tokenizer_for

PUBLIC = source_folder(CACHE) / "models" / "templates"


@pytest.mark.parametrize("name", templates.ALL)
def test_our_own_templates(name):
    tokenizer = tokenizer_for(templates.ALL[name])
    contract.check_history(tokenizer)
    contract.check_literal(tokenizer)
    contract.check_text(tokenizer)
    contract.check_calls(tokenizer, contract.CALLS)
    contract.check_calls(tokenizer, contract.CALLS[1:2])
    contract.check_calls(tokenizer, contract.CALLS[2:])
    contract.check_noise(tokenizer, required=True)
    contract.check_noise(tokenizer, required=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted(PUBLIC.glob("*.jinja")) or [None], ids=lambda path: path and path.stem
)
def test_llama_cpps_templates(path):
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run `python -m benchmarks.peer`")
    tokenizer = tokenizer_for(path.read_text())
    if path.stem.endswith("-tts"):  # these prepare a text for speech, from a speech program's own variables
        with pytest.raises(RequestError, match="chat template failed"):
            prompt_of(tokenizer, ASKED)
        return
    contract.check_history(tokenizer)
    contract.check_literal(tokenizer)
    if "ASR" not in path.stem:  # its replies are transcripts of speech
        contract.check_text(tokenizer)
        # MiniMax-M3's nested values are elements, and are held to JSON instead.
        contract.check_calls(tokenizer, contract.CALLS[:: 2 if path.stem == "MiniMax-M3" else 1])
