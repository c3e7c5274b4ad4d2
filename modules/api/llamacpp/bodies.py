"""llama.cpp's request bodies."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, StrictBool, StrictInt

from halfbyte.modules.api.llamacpp.samplers import Samplers
from halfbyte.modules.api.off_loop import ListOf
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import MAX_ALTERNATIVES, Grammar, Infill, Request

MAX_CHOICES = 128  # n_cmpl, times the prompts
MAX_RESPONSE_FIELDS = 256
MAX_FILES = 4096
TOKEN_ID = re.compile(r"-?[0-9]{1,18}")  # as a key of logit_bias
MODEL = "A local model is loaded; other names mean the default one"
UNSUPPORTED = ("echo", "lora", "reasoning_budget_end_tag", "reasoning_budget_end_tags", "timings_per_token")

Token = Annotated[StrictInt, Field(ge=0, lt=2**31)]
Parts = str | ListOf[Token | str]  # one text, or texts and token ids in a row
Bias = StrictBool | float  # false bans the token
Text = tuple[str, bool]  # to be tokenized, and whether it may get a BOS
Encoded = Mapping[Text, Sequence[int]]


def texts_in(parts: Parts, add_bos: bool) -> list[Text]:
    """Only a text at the very start gets a BOS."""
    row = [parts] if isinstance(parts, str) else parts
    return [(part, add_bos and not index) for index, part in enumerate(row) if isinstance(part, str)]


def joined(parts: Parts, add_bos: bool, encoded: Encoded) -> list[int]:
    tokens: list[int] = []
    for index, part in enumerate([parts] if isinstance(parts, str) else parts):
        tokens += encoded[part, add_bos and not index] if isinstance(part, str) else [part]
    return tokens


class TokenizeBody(BaseModel):
    model: str | None = Field(None, description=MODEL)
    content: Parts = ""
    add_special: bool | None = Field(False, description="Start with the BOS, if the model uses one")
    parse_special: bool | None = Field(True, description="False reads a special token's spelling as text")
    with_pieces: bool | None = False


class DetokenizeBody(BaseModel):
    model: str | None = Field(None, description=MODEL)
    tokens: ListOf[Token] = Field(default_factory=list)


class Body(Samplers, ABC):
    """The fields that completion and infill share."""

    model: str | None = Field(None, description=MODEL)
    stream: bool = False
    n_cmpl: int = Field(1, ge=1, le=MAX_CHOICES)
    n_probs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    post_sampling_probs: bool = False
    n_indent: int = Field(0, ge=0, lt=2**31, description="The reply ends before a line that is indented less")
    t_max_predict_ms: float = Field(0, description="So long after its first token, it ends with its line")
    return_tokens: bool = False
    return_progress: bool = False
    response_fields: ListOf[str] = Field(default_factory=list, max_length=MAX_RESPONSE_FIELDS)
    logit_bias: dict[str, Bias] | ListOf[tuple[StrictInt | str, Bias]] = Field(  # type: ignore[assignment]
        default_factory=list, description="By token id or by text; false bans"
    )

    OWN_ALIASES: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "max_tokens": ("n_predict", "max_completion_tokens", "max_new_tokens", "num_predict"),
        "n_cmpl": ("n",),
        "n_probs": ("logprobs",),
        "ban_eos_token": ("ignore_eos",),  # llama.cpp bans it, and so never draws it
    }

    def texts(self) -> list[Text]:
        """What `request` needs the tokens of."""
        return [(key, False) for key, _ in self._biases() if isinstance(key, str)]

    def request(self, encoded: Encoded, preset: Mapping[str, float] | None) -> Request:
        first, *more = self._prompts(encoded)
        if (1 + len(more)) * self.n_cmpl > MAX_CHOICES:
            raise RequestError(
                f"The prompts times n_cmpl are over {MAX_CHOICES}; send fewer at a time", "prompt"
            )
        biases = [
            (token, bias)
            for key, bias in self._biases()
            for token in (encoded[key, False] if isinstance(key, str) else [key])
        ]
        numbers = [(token, float(bias)) for token, bias in biases if bias is not False]
        request = self.model_copy(update={"logit_bias": numbers}).to_request(
            first,
            preset,
            more_prompts=tuple(more),
            n=self.n_cmpl,
            logprobs=self.n_probs if self.n_probs or self.return_tokens else None,
            score_after_sampling=self.post_sampling_probs,
            min_indent=self.n_indent,
            max_reply_ms=self.t_max_predict_ms if self.t_max_predict_ms > 0 else None,
            report_progress=self.return_progress and self.stream,
        )
        banned = (*request.sampling.banned_tokens, *(token for token, bias in biases if bias is False))
        return replace(request, sampling=replace(request.sampling, banned_tokens=banned))

    def ignored(self) -> list[str]:
        return [*super().ignored(), *filter((self.model_extra or {}).get, UNSUPPORTED)]

    @abstractmethod
    def _prompts(self, encoded: Encoded) -> Sequence[str | tuple[int, ...] | Infill]: ...

    def _biases(self) -> list[tuple[int | str, Bias]]:
        if isinstance(self.logit_bias, list):
            return self.logit_bias
        return [(int(key) if TOKEN_ID.fullmatch(key) else key, bias) for key, bias in self.logit_bias.items()]

    def _grammar(self) -> Grammar | None:
        grammar = super()._grammar()
        if grammar and (self.model_extra or {}).get("grammar_lazy"):
            raise RequestError(
                "grammar_lazy is not supported; send a grammar of the whole reply", "grammar_lazy"
            )
        if (
            grammar is None
            and "json_schema" in self.model_fields_set
            and "grammar" not in self.model_fields_set
        ):
            return Grammar("json_schema", '{"type": "object"}', "json_schema")  # an empty schema
        return grammar


class PromptObject(BaseModel):
    prompt_string: Parts
    multimodal_data: ListOf[Any] = Field(default_factory=list, description="Refused")


class CompletionBody(Body):
    prompt: Parts | PromptObject | ListOf[Parts | PromptObject] = Field(
        description="A text, texts and token ids in a row, or a list of prompts"
    )

    def texts(self) -> list[Text]:
        rows = (each for each in self._rows() if not isinstance(each, str))
        return [*super().texts(), *(text for row in rows for text in texts_in(row, self.add_bos_token))]

    def _prompts(self, encoded: Encoded) -> list[str | tuple[int, ...]]:
        return [
            row if isinstance(row, str) else tuple(joined(row, self.add_bos_token, encoded))
            for row in self._rows()
        ]

    def _rows(self) -> list[Parts]:
        """A list with a token id in it is one prompt, and any other is several."""
        given: Any = self.prompt
        is_several = isinstance(given, list) and given and not any(isinstance(each, int) for each in given)
        prompts = given if is_several else [given]
        pictures = any(isinstance(each, PromptObject) and each.multimodal_data for each in prompts)
        if pictures or (self.model_extra or {}).get("image_data"):
            name = "multimodal_data" if pictures else "image_data"
            raise RequestError(
                f"{name} is not supported; a model can see pictures through /v1/chat/completions", name
            )
        return [each.prompt_string if isinstance(each, PromptObject) else each for each in prompts]


class ExtraFile(BaseModel):
    filename: str = "tmp"
    text: str


class InfillBody(Body):
    input_prefix: str
    input_suffix: str
    input_extra: ListOf[ExtraFile] = Field(default_factory=list, max_length=MAX_FILES)
    prompt: str = Field("", description="What is written of the middle already")

    def _prompts(self, encoded: Encoded) -> list[Infill]:
        files = tuple((each.filename, each.text) for each in self.input_extra)
        return [Infill(self.input_prefix, self.input_suffix, self.prompt, files, required=True)]
