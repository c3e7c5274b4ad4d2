"""A GGUF's list of tokens: their spellings, their types, and which of them start and end a text."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum

from halfbyte.loaders.tokenizer.gguf.fields import Fields


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # matched whole in a prompt, and hidden in a reply
    USER_DEFINED = 4  # matched whole, and shown
    UNUSED = 5
    BYTE = 6


HIDDEN = frozenset({TokenType.UNKNOWN, TokenType.CONTROL})
WHOLE = HIDDEN | {TokenType.USER_DEFINED}

# Hugging Face's name for a token: the file's name for it, and its id in a SentencePiece file that is silent.
NAMED = {
    "bos_token": ("bos", 1),
    "eos_token": ("eos", 2),
    "unk_token": ("unknown", 0),
    "pad_token": ("padding", None),
}
STOP_KEYS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Most files have no list of stop tokens, so they are known by their spelling, whatever type it gives them.
STOPS = (
    *("<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|endoftext|>"),
    *("<|end_of_text|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "<end_of_utterance>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    "<\uff5cend▁of▁sentence\uff5c>",
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<reponame>"),
    "<|file_sep|>",
)
# These are ordinary text in some vocabularies: Qwen and Gemma write HTML with the first.
STOPS_IF_CONTROL = ("</s>", "<PAD>", "[PAD]", "<REPO>")
# GLM ends a reply by naming who speaks next: the user, or a tool. A file has room for the first alone.
GLM_START, GLM_STOPS = "[gMASK]", ("<|user|>", "<|observation|>")
GEMMA_TURN = "<start_of_turn>"  # which some of Gemma 3's files call ordinary text
MARKER = re.compile(r"<.+>|\[.+\]")
# In a vocabulary with either pair, <|end|> parts the messages of one reply.
HARMONY_ENDS = (("<|return|>", "<|call|>"), ("<|flush|>", "<|calls|>"))


@dataclass(frozen=True, slots=True)
class Tokens:
    texts: list[str]  # by id; each is unique
    types: list[int]
    ids: dict[str, int]
    named: dict[str, int]  # such as {"bos_token": 1}
    stops: frozenset[int]
    twins: dict[int, int | None]  # for a token with a stand-in in `texts`: the one that it repeats, if any

    def with_controls(self, texts: Iterable[str], stop: str) -> "Tokens":
        types = self.types.copy()
        for text in texts:
            types[self.ids[text]] = TokenType.CONTROL
        return replace(self, types=types, stops=self.stops | {self.ids[stop]})


def read_tokens(fields: Fields, rows: int | None, *, sentencepiece: bool) -> Tokens:
    """The tokens that an embedding of `rows` rows can take, less the padding at their end."""
    texts = fields.strings("tokens")
    listed = len(texts)
    types = fields.numbers("token_type", listed, TokenType.NORMAL)
    named = {}
    for name, (key, usual) in NAMED.items():
        token_id = fields.token_id(f"{key}_token_id", listed)
        if sentencepiece and f"{key}_token_id" not in fields:
            token_id = usual
        if token_id is not None:
            named[name] = token_id
    stated = [named.get("eos_token"), *(fields.token_id(f"{key}_token_id", listed) for key in STOP_KEYS)]
    stated += fields.token_ids("eos_token_ids", listed)  # Ollama's

    count = listed if rows is None else min(listed, rows)
    in_use = {*named.values(), *stated}
    while count and types[count - 1] == TokenType.UNUSED and count - 1 not in in_use:
        count -= 1
    if not count:
        raise fields.fault("its vocabulary has no tokens")
    texts, types = texts[:count], types[:count]
    named = {name: token_id for name, token_id in named.items() if token_id < count}

    ids, twins = _index(texts, types, named.values())
    spelled = _stops_by_spelling(ids, types)
    # A file with no types still means <s> as one token. But some name a comma as their BOS, for want of one.
    ends = (named[name] for name in ("bos_token", "eos_token") if name in named)
    for token_id in spelled | {token_id for token_id in ends if MARKER.fullmatch(texts[token_id])}:
        types[token_id] = TokenType.CONTROL
    if GEMMA_TURN in ids and types[ids[GEMMA_TURN]] == TokenType.NORMAL:
        types[ids[GEMMA_TURN]] = TokenType.CONTROL
    stops = spelled | {token_id for token_id in stated if token_id is not None and token_id < count}
    if any(all(text in ids for text in pair) for pair in HARMONY_ENDS):
        stops -= {ids.get("<|end|>")}
    return Tokens(texts, types, ids, named, frozenset(stops), twins)


def _index(
    texts: list[str], types: list[int], named: Collection[int]
) -> tuple[dict[str, int], dict[int, int | None]]:
    """The ids and the twins. An empty or repeated token gets a stand-in, in `texts` too.

    Of a repeat, the one that the file names keeps its spelling, or else one that is matched whole, or else
    the first. Tokens that were not UTF-8 often repeat, since their bytes were read as U+FFFD.
    """
    ids = dict(zip(texts, range(len(texts)), strict=True))
    if len(ids) == len(texts) and "" not in ids:
        return ids, {}
    by_claim = sorted(range(len(texts)), key=lambda each: (each in named, types[each] in WHOLE, -each))
    ids = {texts[token_id]: token_id for token_id in by_claim if texts[token_id]}
    twins = {token_id: ids.get(text) for token_id, text in enumerate(texts) if ids.get(text) != token_id}
    for token_id in twins:
        stand_in = f"<|spare_{token_id}|>"
        while stand_in in ids:
            stand_in = f"<{stand_in}>"
        texts[token_id], ids[stand_in] = stand_in, token_id
    return ids, twins


def _stops_by_spelling(ids: Mapping[str, int], types: list[int]) -> set[int]:
    controls = (ids[text] for text in STOPS_IF_CONTROL if text in ids)
    stops = {ids[text] for text in STOPS + GLM_STOPS * (GLM_START in ids) if text in ids}
    stops.update(token_id for token_id in controls if types[token_id] == TokenType.CONTROL)
    if ids.get("</s>") == 2:  # where SentencePiece keeps it; Phi-3 calls it user-defined
        stops.add(2)
    return stops
