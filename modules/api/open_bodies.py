"""The bases of the bodies of protocols that keep growing: what is unknown passes, and is named."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, model_validator

from halfbyte.modules.api.errors import Json
from halfbyte.modules.api.fields import ALIASES, GenerationFields

MAX_TOOLS = 1024
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


class Part(BaseModel):
    """A part of a body, in which null stands for a default."""

    NEEDS: ClassVar[dict[str, tuple[str, ...]]] = {}  # the types that are read, each with its required fields

    @model_validator(mode="before")
    @classmethod
    def _known(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = {name: value for name, value in given.items() if value is not None}
        if not cls.NEEDS or not isinstance(kind := fields.setdefault("type", cls.usual_type(fields)), str):
            return fields
        if kind not in cls.NEEDS:  # its fields may have our names and other meanings
            return {"type": kind}
        if missing := [name for name in cls.NEEDS[kind] if name not in fields]:
            raise ValueError(f"the type {kind} needs {' and '.join(missing)}")
        return fields

    @classmethod
    def usual_type(cls, fields: Json) -> str | None:
        """That of a part that does not say."""
        return None


class OpenBody(GenerationFields):
    NO_EFFECT: ClassVar[frozenset[str]] = frozenset()  # fields that would not change the answer

    model: str | None = Field(None, description="A local model is loaded; other names mean the loaded one")
    stream: bool = False

    def ignored(self) -> list[str]:
        known = self.NO_EFFECT.union(*ALIASES.values())
        unknown = [name for name, value in (self.model_extra or {}).items() if value and name not in known]
        return unknown + ([] if self.add_bos_token else ["add_bos_token"])


def function_tool(name: str, descriptions: Iterable[str], parameters: Json | None) -> Json:
    """A tool as `Chat.tools` holds it."""
    function = {
        "name": name,
        "description": "\n\n".join(filter(None, descriptions)),
        "parameters": parameters,
    }
    return {"type": "function", "function": {key: value for key, value in function.items() if value}}
