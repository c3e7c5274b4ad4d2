"""Every trial's and round's figures, in a JSON file that a stopped run resumes from."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from halfbyte.modules.library.documents import write_atomically

VERSION = 1


@dataclass(frozen=True, slots=True)
class Setup:
    """What all of a file's figures have in common."""

    processor: str
    threads: int
    peers: dict[str, str]  # each one's version


@dataclass(frozen=True, slots=True)
class Round:
    ours: float  # tokens a second
    peers: dict[str, float]  # the same, by a setting's name
    read_rate: float | None = None  # the bytes of weights and KV that our decode read in a second
    bandwidth: float | None = None  # those that the probe read


@dataclass(slots=True)
class Record:
    """A row's figures. The trials hold for any commit of halfbyte, and the rounds for this one."""

    trials: list[dict[str, float]] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    commit: str = ""
    kernels: str = ""
    held_share: float | None = None  # the bytes that hold our weights, over the file's

    @property
    def passes(self) -> list[dict[str, float]]:
        return [*self.trials, *(each.peers for each in self.rounds)]


@dataclass(frozen=True, slots=True)
class Results:
    path: Path
    setup: Setup
    records: dict[str, Record]  # by a row's name

    def save(self) -> None:
        rows = {name: asdict(record) for name, record in self.records.items()}
        document = {"version": VERSION, "setup": asdict(self.setup), "rows": rows}
        write_atomically(self.path, json.dumps(document, indent=1).encode())


def read_results(path: Path) -> Results:
    try:
        document = json.loads(path.read_bytes())
        if document["version"] != VERSION:
            raise ValueError(f"its version is {document['version']}, not {VERSION}")
        records = {
            name: Record(**row | {"rounds": [Round(**each) for each in row["rounds"]]})
            for name, row in document["rows"].items()
        }
        return Results(path, Setup(**document["setup"]), records)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SystemExit(
            f"{path} holds no results that can be read ({error}); name another --results"
        ) from None


def resume_results(path: Path, setup: Setup) -> Results:
    results = read_results(path) if path.exists() else Results(path, setup, {})
    if results.setup != setup:
        raise SystemExit(f"{path} is of {results.setup}, and this run of {setup}; name another --results")
    return results
