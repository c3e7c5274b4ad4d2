"""Text to token ids and back, and chat templates. It imports no torch and runs none of a model's code."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import tokenizers

from halfbyte.loaders.config import Config, read_file
from halfbyte.loaders.errors import ChatTemplateError, LoadError
from halfbyte.loaders.tokenizer import jinja
from halfbyte.loaders.tokenizer.vocabulary import SPACE, read_vocabulary

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
SURROGATE = re.compile("[\ud800-\udfff]")
# The tokens that a folder may name, with what each usually is where it does not.
NAMED_TOKENS = {
    "bos_token": ("<s>", "<|endoftext|>"),
    "eos_token": ("</s>", "<|endoftext|>"),
    "unk_token": ("<unk>",),
    "pad_token": (),
}


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        named_tokens: Mapping[str, str],
        adds_bos: bool,
        eos_ids: Iterable[int],
        chat_template: str | None,
        named_templates: Mapping[str, str] = MappingProxyType({}),
        twins: Mapping[int, int | None] = MappingProxyType({}),
    ) -> None:
        """`twins` maps a token that is only a stand-in in the backend to the one that it reads as, if any."""
        self.backend = backend
        self.named_tokens = dict(named_tokens)  # such as {"bos_token": "<s>"}
        self.bos_id: int | None = backend.token_to_id(named_tokens.get("bos_token", ""))
        self.adds_bos = adds_bos and self.bos_id is not None  # a model may name a BOS and not use it
        self.eos_ids = frozenset(eos_ids)
        self.chat_template = chat_template
        self.named_templates = dict(named_templates)  # such as {"tool_use": ...}
        self._twins = dict(twins)
        added = backend.get_added_tokens_decoder()
        special = {token_id for token_id, token in added.items() if token.special}
        self.special_ids = frozenset(each for each in special if twins.get(each, each) in special)
        self._added = {token_id: token.content for token_id, token in added.items()}

        decoder = backend.decoder.__getstate__().decode() if backend.decoder else ""
        self._byte_of = _byte_level_alphabet() if '"ByteLevel"' in decoder else None
        self._has_byte_tokens = '"ByteFallback"' in decoder
        self._drops_first_space = bool(backend.decoder) and backend.decoder.decode([f"{SPACE}a"]) == "a"

    @property
    def vocab_size(self) -> int:
        """How many tokens there are. A model's own count may be larger, with padding."""
        return self.backend.get_vocab_size()

    def encode(self, text: str, add_bos: bool = True) -> list[int]:
        """The text's token ids.

        With `add_bos`, a model that uses a BOS gets exactly one, even if the text starts with it.
        """
        text = SURROGATE.sub("\ufffd", text)  # JSON can carry half a character, and UTF-8 cannot
        encodings = self.backend.encode_batch_fast([text], add_special_tokens=False)  # this one frees the GIL
        return self.with_bos(encodings[0].ids) if add_bos else encodings[0].ids

    def with_bos(self, ids: list[int]) -> list[int]:
        if self.bos_id is None or not self.adds_bos:
            return ids
        start = next((index for index, token_id in enumerate(ids) if token_id != self.bos_id), len(ids))
        return [self.bos_id, *ids[start:]]

    def decode(self, ids: Iterable[int], skip_special: bool = False) -> str:
        """The text that starts with these tokens. Bytes that are not UTF-8 become U+FFFD."""
        hidden = self.special_ids if skip_special else ()
        data = b"".join(self.token_bytes(token_id) for token_id in ids if token_id not in hidden)
        return (data.removeprefix(b" ") if self._drops_first_space else data).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. An id that the tokenizer lacks adds nothing."""
        if token_id in self._twins:
            return b"" if (twin := self._twins[token_id]) is None else self.token_bytes(twin)
        piece = self._added.get(token_id) or (0 <= token_id < 2**32 and self.backend.id_to_token(token_id))
        if not piece:
            return b""
        if self._byte_of is not None:
            if token_id in self._added:
                return piece.encode()
            return b"".join(self._byte_of.get(letter) or letter.encode() for letter in piece)
        if self._has_byte_tokens and (byte := BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace(SPACE, " ").encode()

    def template_for(self, *, tools: bool) -> str | None:
        """The model's chat template. Some have another for a chat that offers tools."""
        return self.named_templates.get("tool_use", self.chat_template) if tools else self.chat_template

    def replace_template(self, template: str) -> None:
        self.chat_template, self.named_templates = template, {}

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = True,
        **template_kwargs: Any,
    ) -> str:
        """The prompt for a conversation, made in a sandbox. `chat_template=` replaces the model's."""
        variables = {"chat_template": self.chat_template, **self.named_tokens, **template_kwargs}
        if (template := variables.pop("chat_template")) is None:
            raise ChatTemplateError("this model has no chat template; use text completion instead")
        variables |= {"messages": [*map(dict, messages)], "add_generation_prompt": add_generation_prompt}
        try:
            return jinja.render(template, variables)
        except Exception as error:  # a template can raise anything that an expression can
            raise ChatTemplateError(f"the model's chat template failed on these messages: {error}") from error


def load_tokenizer(folder: Path, model_config: Config | None = None) -> Tokenizer:
    """The tokenizer in a folder. `model_config`, from elsewhere, may name more end tokens."""
    config = Config.read(folder / "tokenizer_config.json", optional=True)
    backend = read_vocabulary(folder, config)
    sources = [config, Config.read(folder / "special_tokens_map.json", optional=True)]
    named = _named_tokens(backend, sources)
    extra = [_content(token) for source in sources for token in source.items("additional_special_tokens")]
    _make_special(backend, [*named.values(), *extra])

    bos_id, eos_id = (backend.token_to_id(named.get(key, "")) for key in ("bos_token", "eos_token"))
    templates = _chat_templates(folder, config)
    return Tokenizer(
        backend,
        named_tokens=named,
        adds_bos=config.flag("add_bos_token", backend.encode("a").ids[:1] == [bos_id]),
        eos_ids=_eos_ids(folder, model_config, bos_id, eos_id),
        chat_template=templates.pop("default", None),
        named_templates=templates,
    )


def _content(token: object) -> str:
    """A token is written as its text, or as an object that holds it."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _named_tokens(backend: tokenizers.Tokenizer, sources: Sequence[Config]) -> dict[str, str]:
    """The texts of the BOS, the EOS and the like.

    March 2023 folders give empty strings, which count as unsaid. A null says that there is none.
    """
    named = {}
    for key, usual in NAMED_TOKENS.items():
        stated = [_content(source.get(key)) for source in sources]
        is_null = sources[0].values.get(key, "") is None
        for text in stated if is_null else (*stated, *usual):
            if text and backend.token_to_id(text) is not None:
                named[key] = text
                break
    return named


def _make_special(backend: tokenizers.Tokenizer, texts: Iterable[str]) -> None:
    """Has these tokens matched whole, in the raw text. Early LLaMA files match them only after a space."""
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    for text in texts:
        if text and backend.token_to_id(text) is not None:
            token = added.get(text) or tokenizers.AddedToken(text)
            if token.normalized or not token.special:
                strip = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                backend.add_special_tokens(
                    [tokenizers.AddedToken(text, normalized=False, special=True, **strip)]
                )


def _eos_ids(folder: Path, model_config: Config | None, bos_id: int | None, eos_id: int | None) -> set[int]:
    ids = set() if eos_id is None else {eos_id}
    configs = [
        Config.read(folder / name, optional=True) for name in ("config.json", "generation_config.json")
    ]
    configs += [model_config] if model_config else []
    for config in (part for whole in configs for part in (whole, whole.section("text_config"))):
        stated = config.ids("eos_token_id")
        # March 2023 LLaMA configs are off by one: they call the tokenizer's BOS the EOS.
        if stated != [bos_id] or config.ids("bos_token_id") in ([], [bos_id]):
            ids.update(stated)
    return ids


def _chat_templates(folder: Path, config: Config) -> dict[str, str]:
    """By name. Files come before the config, which has one template or a list of named ones."""
    if "chat_template" not in config and not (folder / "chat_template.jinja").exists():
        config = Config.read(folder / "chat_template.json", optional=True)
    entries = [
        each if isinstance(each, dict) else {"template": each} for each in config.items("chat_template")
    ]
    stated = {str(each.get("name", "default")): each.get("template") for each in reversed(entries)}
    templates = {name: text for name, text in stated.items() if text and isinstance(text, str)}
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    for name, file in files.items():
        if (path := folder / file).exists():
            try:
                templates[name] = read_file(path).decode("utf-8-sig")
            except UnicodeDecodeError as error:
                raise LoadError(f"{path} is not UTF-8 text; save it as that") from error
    return templates


def _byte_level_alphabet() -> dict[str, bytes]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others, in order, from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in visible]
    letters = [*map(chr, visible), *(chr(0x100 + index) for index in range(len(others)))]
    return {letter: bytes([byte]) for letter, byte in zip(letters, visible + others, strict=True)}
