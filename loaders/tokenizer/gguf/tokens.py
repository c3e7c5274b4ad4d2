"""A GGUF's list of tokens: their spellings, their types, and which of them start and end a text."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from halfbyte.loaders.tokenizer.gguf.fields import Fields
from halfbyte.loaders.tokenizer.tokenizer import SURROGATE


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # matched whole in a prompt, and hidden in a reply
    USER_DEFINED = 4  # matched whole, and shown
    UNUSED = 5
    BYTE = 6


# Hugging Face's name for a token: the file's name for it, and its id in a SentencePiece file that is silent.
NAMED = {
    "bos_token": ("bos", 1),
    "eos_token": ("eos", 2),
    "unk_token": ("unknown", 0),
    "pad_token": ("padding", None),
}
STOP_KEYS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file has no list of stop tokens, so they are known by their spelling, whatever type it gives them.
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
# In a vocabulary with either pair, <|end|> parts the messages of one reply.
HARMONY_ENDS = (("<|return|>", "<|call|>"), ("<|flush|>", "<|calls|>"))


@dataclass(frozen=True, slots=True)
class Tokens:
    texts: list[str]  # by id; each is unique, and is valid Unicode
    types: list[int]
    ids: dict[str, int]
    named: dict[str, int]  # such as {"bos_token": 1}
    stops: frozenset[int]
    # What the file spells for each token that has a stand-in in `texts`: it can be written, but never read.
    replaced: dict[int, str]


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

    count = listed if rows is None else min(listed, rows)
    in_use = {*named.values(), *stated}
    while count and types[count - 1] == TokenType.UNUSED and count - 1 not in in_use:
        count -= 1
    if not count:
        raise fields.fault("its vocabulary has no tokens")
    del texts[count:], types[count:]
    named = {name: token_id for name, token_id in named.items() if token_id < count}

    ids, replaced = _index(texts, named)
    spelled = _stops_by_spelling(ids, types)
    for token_id in spelled:
        types[token_id] = TokenType.CONTROL
    stops = spelled | {token_id for token_id in stated if token_id is not None and token_id < count}
    if any(all(text in ids for text in pair) for pair in HARMONY_ENDS):
        stops -= {ids.get("<|end|>")}
    return Tokens(texts, types, ids, named, frozenset(stops), replaced)


def _index(texts: list[str], named: Mapping[str, int]) -> tuple[dict[str, int], dict[int, str]]:
    """Each token's id. An empty, repeated or non-UTF-8 token gets a stand-in, in `texts` too."""
    ids = {text: token_id for token_id, text in enumerate(texts)}
    ids.update({texts[token_id]: token_id for token_id in named.values()})
    if len(ids) == len(texts) and "" not in ids and not SURROGATE.search("".join(texts)):
        return ids, {}
    replaced = {
        token_id: text
        for token_id, text in enumerate(texts)
        if not text or ids[text] != token_id or SURROGATE.search(text)
    }
    for token_id in replaced:
        stand_in = f"<|unspelled_{token_id}|>"
        while stand_in in ids:
            stand_in = f"<{stand_in}>"
        texts[token_id] = stand_in
    return {text: token_id for token_id, text in enumerate(texts)}, replaced


def _stops_by_spelling(ids: Mapping[str, int], types: list[int]) -> set[int]:
    controls = (ids[text] for text in STOPS_IF_CONTROL if text in ids)
    return {ids[text] for text in STOPS if text in ids} | {
        token_id for token_id in controls if types[token_id] == TokenType.CONTROL
    }
