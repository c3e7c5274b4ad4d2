"""From the user's text to windows of calibration tokens."""

import json
import logging
from collections.abc import Iterator
from datetime import date
from typing import Any

import torch
from torch import Tensor

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

FEWEST_TOKENS = 32
CHARACTERS_A_TOKEN = 16  # far more than any prose has
# For templates that print the date: on today's, a run could not resume or be repeated tomorrow.
TEMPLATE_DAY = date(2026, 12, 31)


def text_of_records(text: str, source: str, tokenizer: Tokenizer) -> str:
    """The documents of a JSON Lines file, or of one JSON list, end to end."""
    documents = []
    for place, record in _records(text, source):
        match record:
            case str(document) | {"text": str(document)}:
                documents.append(document)
            case {"messages": [_, *_] as messages} if all(map(_is_message, messages)):
                documents.append(_conversation(messages, tokenizer))
            case _:
                raise HalfbyteError(
                    f'{source}, {place}: expected {{"text": "..."}} or '
                    '{"messages": [{"role": "...", "content": "..."}]}'
                )
    return "\n\n".join(documents)


def _records(text: str, source: str) -> Iterator[tuple[str, Any]]:
    is_list = text.lstrip().startswith("[")
    for number, line in enumerate([text] if is_list else text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise HalfbyteError(
                f"{source}, line {number + getattr(error, 'lineno', 1) - 1}: not JSON; "
                "put one record on each line, or name plain text .txt"
            ) from None
        if is_list:
            yield from ((f"item {index}", item) for index, item in enumerate(value, 1))
        else:
            yield f"line {number}", value


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _conversation(messages: list[dict[str, str]], tokenizer: Tokenizer) -> str:
    if tokenizer.chat_template is None:
        return "\n".join(f"{message['role']}: {message['content']}" for message in messages)
    return tokenizer.render_chat(messages, add_generation_prompt=False, strftime_now=TEMPLATE_DAY.strftime)


def spread_windows(tokenizer: Tokenizer, text: str, source: str, count: int, window: int) -> Tensor:
    """int64 [windows, tokens], evenly spaced over the text and never overlapping. A short text gives less."""
    excerpt = window * CHARACTERS_A_TOKEN
    if len(text) > excerpt * count:  # tokenizing gigabytes would take longer than quantizing
        text = "\n\n".join(text[start : start + excerpt] for start in _spaced(len(text), count))
    tokens = torch.tensor(tokenizer.encode(text))
    if len(tokens) < min(window, FEWEST_TOKENS):
        raise HalfbyteError(
            f"{source} has only {len(tokens)} tokens; give a longer text, or drop --calibration"
        )
    if len(tokens) < window * count:
        logger.warning(
            "%s has %d tokens of the %d wanted; more text gives a better model",
            source,
            len(tokens),
            window * count,
        )
        window = min(window, len(tokens))
        count = len(tokens) // window
    windows = torch.stack([tokens[start : start + window] for start in _spaced(len(tokens), count)])
    if tokenizer.adds_bos:
        windows[:, 0] = tokens[0]
    return windows


def _spaced(length: int, count: int) -> list[int]:
    return [index * length // count for index in range(count)]
