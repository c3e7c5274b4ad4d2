"""A model that is in memory, as the page and the API describe it."""

from dataclasses import dataclass, fields
from typing import Any, Self

from halfbyte.modules.model.info import ModelInfo


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadedModel(ModelInfo):
    memory_bytes: int  # resident in its processes, and on GPUs
    gpu_bytes: int  # of those
    expires_in: float | None  # the seconds that it stays if nothing more is asked of it; None is for ever

    @classmethod
    def of(cls, info: ModelInfo, **usage: Any) -> Self:
        return cls(**{field.name: getattr(info, field.name) for field in fields(ModelInfo)}, **usage)
