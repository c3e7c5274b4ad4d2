"""Keeps what users write from becoming control tokens.

Before a template runs, each control token's spelling in a user's text is swapped for a number. So every
spelling in what the template gives is the template's own, and the numbers are encoded as the text they hid.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers

from halfbyte.loaders.tokenizer.tokenizer import SURROGATE, Tokenizer

ID_DIGITS = 10
BARRED = re.compile(r"<[|\uff5c]\S+[|\uff5c]>")  # Qwen and DeepSeek do not call all of these special


class Literal:
    def __init__(self, tokenizer: Tokenizer, template: str = "") -> None:
        """Control tokens are special, or are added and look like `<|user|>` or are in `template`."""
        self._tokenizer = tokenizer
        self._added = tokenizer.backend.get_added_tokens_decoder()
        self.controls = {
            token.content: token_id
            for token_id, token in self._added.items()
            if token.content.strip() and (token.special or _is_control(token.content, template))
        }
        self._spelling = re.compile(any_of(self.controls))
        # Digits come through `tojson`, `upper`, `trim` and the like unchanged.
        self._hidden, self._alias = (f"9{secrets.randbelow(10**20):020}" for _ in range(2))
        self._number = re.compile(rf"{self._hidden}(\d{{{ID_DIGITS}}})")

    def hide(self, text: str, keep: Collection[str] = ()) -> str:
        def hidden(found: re.Match[str]) -> str:
            return found[0] if found[0] in keep else f"{self._hidden}{self.controls[found[0]]:0{ID_DIGITS}}"

        return self._spelling.sub(hidden, text)

    def hide_within(self, value: Any) -> Any:
        """A copy of what JSON can hold, with every key and string hidden."""
        if isinstance(value, str):
            return self.hide(value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide_within(each) for key, each in value.items()}
        return [self.hide_within(each) for each in value] if isinstance(value, list | tuple) else value

    def show(self, text: str) -> str:
        return self._number.sub(lambda found: self._added[int(found[1])].content, text)

    def encode(self, text: str, add_bos: bool) -> list[int]:
        tokenizer = self._tokenizer
        if self._hidden not in text:
            return tokenizer.encode(text, add_bos)
        aliased = self.show(self._spelling.sub(lambda found: self._alias_of(found[0]), text))
        backend, real_ids = self._aliased_backend
        found = backend.encode_batch_fast([SURROGATE.sub("\ufffd", aliased)], add_special_tokens=False)[0].ids
        ids = [token for each in found for token in real_ids.get(each, (each,))]
        return tokenizer.with_bos(ids) if add_bos else ids

    def _alias_of(self, spelling: str) -> str:
        return f"<{self._alias}-{self.controls[spelling]}>"

    @cached_property
    def _aliased_backend(self) -> tuple[tokenizers.Tokenizer, dict[int, tuple[int, ...]]]:
        """One that knows the control tokens only by aliases, and what its ids stand for where they differ."""
        own = self._tokenizer.backend
        backend = tokenizers.Tokenizer(own.model)
        backend.normalizer, backend.pre_tokenizer = own.normalizer, own.pre_tokenizer
        renamed = {
            token_id: tokenizers.AddedToken(
                self._alias_of(token.content) if token.content in self.controls else token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in self._added.items()
        }
        backend.add_tokens(list(renamed.values()))
        real_ids: dict[Any, tuple[int, ...]] = {
            backend.token_to_id(token.content): (token_id,) for token_id, token in renamed.items()
        }
        # A vocabulary may hold a control token among its ordinary pieces too. Then it is spelled by letters.
        unknown = self._tokenizer.named_tokens.get("unk_token")
        spelled = {
            token_id: tuple(piece.id for letter in spelling for piece in own.model.tokenize(letter))
            for spelling, token_id in self.controls.items()
            if spelling != unknown and own.model.token_to_id(spelling) == token_id
        }
        return backend, spelled | real_ids


def any_of(spellings: Iterable[str]) -> str:
    """A pattern for the longest of them. It branches by letter, as some vocabularies have thousands."""
    ordered = sorted(spellings)
    if len(ordered) < 2:
        return re.escape(ordered[0]) if ordered else "(?!)"
    branches = [
        re.escape(letter) + any_of(each[1:] for each in group)
        for letter, group in groupby(filter(None, ordered), lambda each: each[0])
    ]
    if ordered[0] and len(branches) == 1:
        return branches[0]
    return f"(?:{'|'.join(branches)}){'' if ordered[0] else '?'}"


def _is_control(spelling: str, template: str) -> bool:
    """Some vocabularies add plain words and runs of spaces, which a template may hold by chance."""
    is_tag = any(bracket in spelling for bracket in "<[") and len(spelling) > 2
    return BARRED.fullmatch(spelling) is not None or (is_tag and spelling in template)
