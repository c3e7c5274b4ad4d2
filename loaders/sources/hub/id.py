"""The name of a model on the Hugging Face Hub, as users type or paste it."""

import os
import re
from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import parse_qs, unquote

SITE = re.compile(r"(https?://)?(www\.)?(huggingface|hf)\.co/|hf://", re.IGNORECASE)
HUB_ID = re.compile(
    r"(?P<id>(\w[\w.-]*/)?\w[\w.-]*)"
    r"(:(?P<suffix>\w[\w./%+-]*?)"
    r"|/tree/(?P<branch>\w[\w./%+-]*?)"
    r"|/((blob|resolve)/(?P<revision>\w[\w.%+-]*)/)?(?P<file>([^./][^/]*/)*[^./][^/]*\.(?i:gguf)))?/?",
    re.ASCII,
)
ID_WITH_QUERY = re.compile(r"[\w.-]+/[\w.:-]+/?\?")
# A repository's other pages, and its files that are no GGUFs. Each stands for the model.
OTHER_PAGE = re.compile(
    r"(?P<id>\w[\w.-]*/\w[\w.-]*)"
    r"/((blob|resolve|raw|commits?)/(?P<revision>\w[\w.%+-]*)|discussions|settings)(/.*)?",
    re.ASCII,
)


@dataclass(frozen=True, slots=True)
class HubModel:
    repo_id: str
    branch: str | None = None  # if the repository has no such branch, see `without_branch`
    quantization: str | None = None  # a GGUF's tag, or its file's name

    @classmethod
    def parse(cls, name: str, needs_owner: bool = True) -> Self | None:
        """From ORG/NAME, ORG/NAME:BRANCH, ORG/NAME:TAG, ORG/NAME/FILE.gguf, or a page's address."""
        shown, site = None, _site_length(name)
        if site or ID_WITH_QUERY.match(name):  # elsewhere a ? or a # is part of a file's name
            name, _, query = name[site:].partition("#")[0].partition("?")
            shown = parse_qs(query).get("show_file_info", [None])[0]  # the page's panel for one GGUF
        match = HUB_ID.fullmatch(name)
        if site and not match and (page := OTHER_PAGE.fullmatch(name)):
            return cls(page["id"], page["revision"] and unquote(page["revision"]))
        if not match or ("/" not in match["id"] and (needs_owner or match["file"])):
            return None
        if match["branch"] and not site:
            return None
        branch = match["suffix"] or match["branch"] or match["revision"]
        file = match["file"] and (unquote(match["file"]) if site else match["file"])
        return cls(match["id"], branch and unquote(branch), file or shown)

    @property
    def is_on_main(self) -> bool:
        return self.branch in (None, "main")

    def without_branch(self) -> Self | None:
        """Its other reading: what looks like a branch is a quantization, or a subfolder, of the main one."""
        if self.is_on_main or self.quantization or not self.branch:
            return None
        return replace(self, branch=None, quantization=self.branch.removeprefix("main/"))

    @property
    def folder_name(self) -> str:
        parts = [self.repo_id] if self.is_on_main else [self.repo_id, self.branch or ""]
        return re.sub(r"[^\w.+-]", "_", "_".join(parts))

    @property
    def gguf_folder_name(self) -> str:
        """The folder of its GGUFs if it has other weights too, which keep `folder_name` to themselves."""
        return f"{self.folder_name}_GGUF"


def _site_length(address: str) -> int:
    """How much of an address names the Hub, or the mirror that HF_ENDPOINT gives."""
    if site := SITE.match(address):
        return site.end()
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    return len(mirror) + 1 if mirror and address.startswith(f"{mirror}/") else 0
