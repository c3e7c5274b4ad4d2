"""The fields that every generating route takes, in each client's spelling."""

import dataclasses
import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from pydantic import ConfigDict, Field, create_model, model_validator

from halfbyte.modules.api.constraints import foreign_constraints, unread_constraints
from halfbyte.modules.api.errors import Json
from halfbyte.modules.api.off_loop import ListOf
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import LARGE, SAMPLING_RANGES, AnyPrompt, Grammar, Request, Sampling
from halfbyte.modules.library.pauses import PAUSES

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

NEUTRAL = Sampling()
# Each is read where the name before it is absent.
ALIASES = {
    "max_tokens": ("max_new_tokens", "n_predict", "num_predict", "max_length"),
    "min_tokens": ("min_length",),
    "stop": ("stopping_strings", "stop_sequence"),
    "repetition_penalty": ("rep_pen", "repeat_penalty"),
    "repetition_penalty_range": ("rep_pen_range", "repeat_last_n"),
    "presence_penalty": ("presence_pen",),
    "frequency_penalty": ("frequency_pen",),
    "typical_p": ("typical",),
    "truncation_length": ("num_ctx", "max_context_length"),
    "seed": ("sampler_seed",),
    "custom_token_bans": ("banned_tokens",),
    "grammar": ("grammar_string", "guided_grammar", "ebnf"),
}
NO_LIMIT = (-1, -2)  # llama.cpp's and Ollama's values of max_tokens
OFF_AT_MINUS_ONE = ("top_k", "repetition_penalty_range", "dry_penalty_last_n", "seed")
# What would change the answer and is not implemented. Zero, false and empty values ask for nothing...
UNSUPPORTED = (
    "adaptive_target",
    "allowed_token_ids",
    "auto_max_new_tokens",
    "bad_words",
    "banned_strings",
    "dynamic_temperature",
    "dynatemp_range",
    "early_stopping",
    "epsilon_cutoff",
    "eta_cutoff",
    "format",
    "function_call",
    "functions",
    "grammar_lazy",
    "guided_whitespace_pattern",
    "instruction_template",
    "max_tokens_second",
    "mirostat",
    "mirostat_mode",
    "negative_prompt",
    "nsigma",
    "penalty_alpha",
    "reasoning_effort",  # on the routes that do not declare it, as are the next and suffix
    "response_format",
    "response_schema",
    "skew",
    "smoothing_factor",
    "structural_tag",
    "suffix",
    "top_a",
    "top_n_sigma",
)
# ...and of these, neither does 1.
UNSUPPORTED_OFF_AT_ONE = (
    "best_of",
    "encoder_repetition_penalty",
    "guidance_scale",
    "length_penalty",
    "min_keep",
    "num_beams",
    "rep_pen_slope",
    "tfs",
    "tfs_z",
)


def _sampler_field(name: str) -> Any:
    default, (lowest, highest) = getattr(NEUTRAL, name), SAMPLING_RANGES[name]
    bounds: Json = {"minimum": -1 if name in OFF_AT_MINUS_ONE else lowest, "maximum": highest}
    return type(default), Field(default, json_schema_extra=bounds)


SamplerNumbers: Any = create_model(
    "SamplerNumbers", **{name: _sampler_field(name) for name in SAMPLING_RANGES}
)


class GenerationFields(SamplerNumbers):
    """The fields of a request to generate. Null stands for a default, and unknown fields pass."""

    model_config = ConfigDict(extra="allow")
    OWN_ALIASES: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    max_tokens: int | None = None
    min_tokens: int = 0
    do_sample: bool = Field(True, description="False is greedy")
    temperature_last: bool = False
    seed: int | None = Field(None, description="-1 draws one")
    preset: str | None = Field(None, description="Its sampler values replace the request's")
    dry_sequence_breakers: str | ListOf[str] = Field(list(NEUTRAL.dry_sequence_breakers))
    logit_bias: dict[int, float] | ListOf[tuple[int, float]] = Field(default_factory=list)
    custom_token_bans: str | ListOf[int] = Field("", description="Token ids; as a string, with commas")
    stop: str | ListOf[str] = ""
    stop_token_ids: ListOf[int] = Field(default_factory=list)
    ignore_eos: bool = False
    ban_eos_token: bool = False
    add_bos_token: bool = True
    skip_special_tokens: bool = True
    truncation_length: int | None = Field(None, description="Cut the prompt to fit; 0 is the whole context")
    grammar: str = Field("", description="GBNF or Lark")
    json_schema: Json = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _resolve_aliases(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {name: value for name, value in body.items() if value is not None}
        for name, value in given.items():
            if isinstance(value, float) and not math.isfinite(value):
                raise RequestError(f"{name} is {value}, but must be a finite number", name)
        for name, others in {**ALIASES, **cls.OWN_ALIASES}.items():
            if spellings := [each for each in (name, *others) if each in given]:
                given[name] = given[spellings[0]]
        if "max_tokens" in body:  # here null asks for the rest of the context
            given.setdefault("max_tokens", None)
        if body.get("max_tokens") is None and given.get("max_tokens") in NO_LIMIT:
            given["max_tokens"] = None
        return given

    def to_request(self, prompt: AnyPrompt, preset: Mapping[str, float] | None, **more: Any) -> Request:
        settings: Json = {
            "max_tokens": self.max_tokens,
            "sampling": self._sampling(preset),
            "unset_samplers": self._unset_samplers(preset),
            "stop": tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
            "stop_token_ids": tuple(self.stop_token_ids),
            "ignore_eos": self.ignore_eos,
            "min_tokens": LARGE if self.ban_eos_token else self.min_tokens,
            "grammar": self._grammar(),
            "add_bos": self.add_bos_token,
            "skip_special_tokens": self.skip_special_tokens,
            "truncate": self.truncation_length is not None,
            "context_limit": self.truncation_length or None,
        }
        return Request(prompt, **settings | more)

    def ignored(self) -> list[str]:
        """The unsupported fields that ask for something."""
        extra = self.model_extra or {}
        names = [name for name in UNSUPPORTED if _is_set(extra.get(name))]
        names += [name for name in UNSUPPORTED_OFF_AT_ONE if _is_set(extra.get(name), off_at_one=True)]
        names += unread_constraints(extra)
        if extra.get("modalities", ["text"]) != ["text"]:
            names.append("modalities")
        if self._reorders(extra.get("sampler_priority", [])):
            names.append("sampler_priority")
        return names

    def _sampling(self, preset: Mapping[str, float] | None) -> Sampling:
        values = {name: getattr(self, name) for name in (*SAMPLING_RANGES, "temperature_last", "seed")}
        values = {name: v for name, v in values.items() if not (v == -1 and name in OFF_AT_MINUS_ONE)}
        if not self.do_sample:
            values["temperature"] = 0
        biases = self.logit_bias.items() if isinstance(self.logit_bias, dict) else self.logit_bias
        return Sampling(
            **(values if preset is None else {**preset, "seed": values.get("seed")}),
            logit_bias=tuple(biases),
            banned_tokens=tuple(_json_list(self.custom_token_bans, int, "custom_token_bans")),
            dry_sequence_breakers=tuple(_json_list(self.dry_sequence_breakers, str, "dry_sequence_breakers")),
        )

    def _unset_samplers(self, preset: Mapping[str, float] | None) -> frozenset[str]:
        given = self.model_fields_set | (set() if self.do_sample else {"temperature"})
        return frozenset(SAMPLING_RANGES.keys() - (given if preset is None else preset))

    def _grammar(self) -> Grammar | None:
        given = self._constraints()
        if len(given) > 1:
            first, second, *_ = (each.param for each in given)
            raise RequestError(f"{first} and {second} both constrain the reply; send one", first)
        return given[0] if given else None

    def _constraints(self) -> list[Grammar]:
        own = [Grammar("grammar", self.grammar)] if self.grammar.strip() else []
        if self.json_schema:
            own.append(Grammar("json_schema", json.dumps(self.json_schema), "json_schema"))
        return own + foreign_constraints(self.model_extra or {})

    def _reorders(self, priority: Any) -> bool:
        """Clients always send the whole list, which matters only for the samplers that are on."""
        names = re.findall(r"\w+", str(priority).replace("\\n", ","))
        fields = [{"dry": "dry_multiplier", "xtc": "xtc_probability"}.get(name, name) for name in names]
        active = [name for name in SAMPLING_RANGES if getattr(self, name) not in (getattr(NEUTRAL, name), -1)]
        if self.temperature_last and "temperature" in active:
            active.remove("temperature")
        ours = [field.name for field in dataclasses.fields(Sampling) if field.name in active]
        return [name for name in fields if name in active] != [name for name in ours if name in fields]


def warn_ignored(names: Sequence[str]) -> list[str]:
    """Logs the names of fields that have no effect, and gives the warnings for the reply."""
    warnings = [f"{name!a:.80} is not supported and was ignored" for name in names[:50]]
    if warnings:
        logger.warning("In a request, %s", "; ".join(warnings))
    return warnings


def _is_set(value: Any, off_at_one: bool = False) -> bool:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return bool(value) and value != "None"
    return number > 0 and not (off_at_one and number == 1)


def _json_list(value: str | list[Item], kind: type[Item], param: str) -> list[Item]:
    """SillyTavern sends a list as a string, with or without its brackets."""
    if not isinstance(value, str):
        return value
    text = value.strip().strip(",")
    try:
        items = json.loads(text if text.startswith("[") else f"[{text}]", strict=False, **PAUSES)
    except (ValueError, RecursionError):
        items = [None]
    if not all(type(item) is kind for item in items):
        what = "token ids" if kind is int else "quoted strings"
        raise RequestError(f"{param} must hold {what}, with commas between them", param)
    return items
