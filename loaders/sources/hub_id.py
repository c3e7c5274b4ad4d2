"""The name of a model on the Hugging Face Hub, as users type it."""

import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote

HUB_ID = re.compile(
    r"(?P<site>https://huggingface\.co/)?(?P<id>(\w[\w.-]*/)?\w[\w.-]*)"
    r"((?(site)/tree/|:)(?P<branch>\w[\w./%+-]*?))?/?",
    re.ASCII,
)


@dataclass(frozen=True, slots=True)
class HubModel:
    repo_id: str
    branch: str | None = None

    @classmethod
    def parse(cls, name: str, needs_owner: bool = True) -> Self | None:
        """From ORG/NAME, ORG/NAME:BRANCH, or the address of the model's page or of a branch's."""
        match = HUB_ID.fullmatch(name)
        if not match or (needs_owner and "/" not in match["id"]):
            return None
        return cls(match["id"], match["branch"] and unquote(match["branch"]))

    @property
    def folder_name(self) -> str:
        parts = [self.repo_id] if self.branch in (None, "main") else [self.repo_id, self.branch or ""]
        return re.sub(r"[^\w.+-]", "_", "_".join(parts))
