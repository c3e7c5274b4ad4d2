"""What a repository on the Hugging Face Hub holds. HF_TOKEN and HF_ENDPOINT apply."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, RepoFile, hf_hub_url
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.hub import http
from halfbyte.loaders.sources.hub.id import HubModel
from halfbyte.loaders.sources.mmproj import mmproj_names
from halfbyte.loaders.sources.quantizations import GgufFiles, group_ggufs, labels, matching
from halfbyte.loaders.sources.weight_files import WeightFiles, group_files

REFUSED = (
    "if it is gated or private, get access to it on huggingface.co, and set HF_TOKEN to a token that may "
    "read it. Otherwise a proxy, or the mirror in HF_ENDPOINT, refuses it"
)


@dataclass(frozen=True, slots=True)
class Repository:
    """One commit's files."""

    hub: HubModel  # with the branch and the quantization told apart
    commit: str
    endpoint: str
    files: dict[str, RepoFile]

    def url_of(self, name: str) -> str:
        return hf_hub_url(self.hub.repo_id, name, revision=self.commit, endpoint=self.endpoint)

    def ggufs(self) -> list[GgufFiles]:
        return group_ggufs(self.files)

    def mmproj_of(self, model: GgufFiles) -> tuple[str, ...]:
        """The file of its tower for pictures, if it has one."""
        return tuple(mmproj_names(model.names[0], self.files)[:1])

    def weights(self) -> list[WeightFiles]:
        """The sets of safetensors or pickles that have a config.json beside them."""
        names = [name for name in self.files if Path(name).name == name]
        if "config.json" not in names:
            return []
        return group_files(Path(), names, lambda name: http.get(self.url_of(name)).content)

    def size(self, names: tuple[str, ...]) -> int:
        return sum(self.files[name].size for name in names if name in self.files)


def open_repository(hub: HubModel) -> Repository:
    """In ORG/NAME:X, a branch X wins over a quantization X."""
    try:
        return _read(hub)
    except RevisionNotFoundError:
        if not (tagged := hub.without_branch()) or not (ggufs := (repository := _read(tagged)).ggufs()):
            raise
    if not matching(ggufs, tagged.quantization or ""):
        raise LoadError(
            f"{hub.repo_id} has no branch or quantization {hub.branch}; "
            f"its quantizations are {', '.join(labels(ggufs))}"
        )
    return repository


@contextmanager
def hub_errors(hub: HubModel) -> Iterator[None]:
    """Turns whatever goes wrong between here and the Hub into one line."""
    repo_id = hub.repo_id
    try:
        yield
    except LoadError:
        raise
    except GatedRepoError as error:
        raise LoadError(f"{repo_id} is gated: accept its terms on huggingface.co and set HF_TOKEN") from error
    except RevisionNotFoundError as error:
        raise LoadError(f"{repo_id} has no branch or commit {hub.branch}; check the spelling") from error
    except RepositoryNotFoundError as error:
        raise LoadError(
            f"{repo_id} is neither a folder here nor a model on Hugging Face; "
            "check the spelling, or set HF_TOKEN if it is private or gated"
        ) from error
    except Exception as error:  # those of the transport, the disk and a garbled answer share no base class
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        advice = "run the same command to resume"
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            reason, advice = reason.removesuffix(": None."), REFUSED
        raise LoadError(f"could not download {repo_id} ({reason}); {advice}") from error


def _read(hub: HubModel) -> Repository:
    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
    commit = str(http.with_retries(partial(api.model_info, hub.repo_id, revision=hub.branch, timeout=30)).sha)
    listing = _list_files(f"{api.endpoint}/api/models/{hub.repo_id}/tree/{commit}?recursive=true")
    return Repository(hub, commit, api.endpoint, {file.path: file for file in listing})


def _list_files(url: str | None) -> Iterator[RepoFile]:
    """The files on every page of a listing. `list_repo_tree` would wait with no limit, and has no timeout."""
    while url:
        page = http.get(url)
        yield from (RepoFile(**entry) for entry in page.json() if entry["type"] == "file")
        url = page.links.get("next", {}).get("url")
