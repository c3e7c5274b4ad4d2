"""The `args` of text-generation-webui's load routes."""

from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, model_validator

from halfbyte.modules.api.fields import warn_ignored
from halfbyte.modules.model.options import checked_kv_bits
from halfbyte.modules.serving.models import Choices


class LoadArguments(BaseModel):
    """Flags by name. They cannot name a path. As in text-generation-webui, 0 and "None" leave one unset."""

    model_config = ConfigDict(extra="allow")

    bits: int | None = Field(None, validation_alias=AliasChoices("wbits", "gptq_bits"), ge=0, le=8)
    group_size: int | None = Field(None, validation_alias="groupsize", ge=-1, le=2**20)
    family: str | None = Field(None, validation_alias=AliasChoices("model_type", "gptq_model_type"))
    context_size: int | None = Field(None, validation_alias=AliasChoices("ctx_size", "n_ctx", "max_seq_len"))
    kv_bits: Annotated[int, AfterValidator(checked_kv_bits)] | None = None
    threads: int | None = Field(None, ge=0, le=1024)
    cpu_only: bool | None = Field(None, validation_alias="cpu")
    cpu_moe: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name.replace("-", "_"): value for name, value in given.items() if value and value != "None"}


def to_choices(arguments: LoadArguments | None) -> Choices:
    """The arguments that are set. Those that are not known are logged."""
    if arguments is None:
        return {}
    warn_ignored(list(arguments.model_extra or ()))
    # Not by model_dump, where an unknown argument such as "bits" would stand in for the field.
    values = {field: getattr(arguments, field) for field in LoadArguments.model_fields}
    return {field: value for field, value in values.items() if value is not None}
