"""What a quantization has finished so far, on disk, so that a run that is killed can go on from there."""

import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from halfbyte.kernels.weight import QuantizedWeight, Weight

logger = logging.getLogger(__name__)

VERSION = 2  # of the files and of the method: blocks from two methods must not be mixed
MATRIX = "matrix-"


class Measured(NamedTuple):
    effects: Mapping[str, float]  # by matrix, the KL divergence for each unit of relative square error
    table: Tensor  # the Hessian of a row of the token embeddings
    head: Tensor  # and of a row of the head
    tokens: int


class SavedWork(Mapping[str, Weight]):
    """The finished matrices by name, read when asked for. Each file appears whole or not at all.

    job.json                 the model, settings and text that the rest belongs to
    tokens.safetensors       the calibration windows
    entering-N.safetensors   what enters layer N, between the passes forward and back
    outputs-N.safetensors    the output Hessians of layer N
    measured.safetensors     the rest of what those passes found
    choices.safetensors      each slot's option
    matrix-NAME.safetensors  one matrix
    state.safetensors        how many blocks are finished, and the activations that enter the next
    """

    def __init__(self, folder: Path, job: Mapping[str, object]) -> None:
        self.folder = folder
        self._job = json.dumps({"version": VERSION, **job}).encode()
        if folder.exists() and not self._is_usable():
            logger.warning(
                "Starting afresh: the unfinished run in %s is damaged or differs from this", folder
            )
            self.remove()

    def tokens(self) -> Tensor | None:
        return self._read("tokens").get("tokens")

    def save_tokens(self, tokens: Tensor) -> None:
        self.folder.mkdir(exist_ok=True)
        self._write("job.json", self._job)
        self._save("tokens", {"tokens": tokens})

    def put_aside(self, index: int, batches: Sequence[Tensor]) -> None:
        self._save(f"entering-{index}", {str(place): one.bfloat16() for place, one in enumerate(batches)})

    def take_back(self, index: int) -> list[Tensor]:
        saved = self._read(f"entering-{index}")
        batches = [saved.pop(str(place)).float() for place in range(len(saved))]
        self._path(f"entering-{index}").unlink()
        return batches

    def output_hessians(self, index: int) -> dict[str, Tensor]:
        return self._read(f"outputs-{index}")

    def save_output_hessians(self, index: int, hessians: Mapping[str, Tensor]) -> None:
        self._save(f"outputs-{index}", {site: one.bfloat16() for site, one in hessians.items()})

    def measured(self) -> Measured | None:
        if not (saved := self._read("measured")):
            return None
        facts = self._facts("measured")
        return Measured(facts["effects"], saved["table"], saved["head"], facts["tokens"])

    def save_measured(self, found: Measured) -> None:
        facts = {"effects": found.effects, "tokens": found.tokens}
        self._save("measured", {"table": found.table, "head": found.head}, facts)

    def choices(self) -> list[int] | None:
        saved = self._read("choices")
        return saved["choices"].tolist() if saved else None

    def save_choices(self, choices: Sequence[int]) -> None:
        self._save("choices", {"choices": torch.tensor(choices)})

    def state(self) -> tuple[int, Tensor, Tensor] | None:
        """The count of finished blocks, and the float and the quantized model's activations after them."""
        saved = self._read("state")
        return (int(saved["blocks"]), saved["exact"], saved["rounded"]) if saved else None

    def save_matrix(self, name: str, weight: Weight) -> None:
        if isinstance(weight, Tensor):
            self._save(MATRIX + name, {"floats": weight})
            return
        values = {field.name: getattr(weight, field.name) for field in fields(weight)}
        tensors = {key: value for key, value in values.items() if isinstance(value, Tensor)}
        self._save(MATRIX + name, tensors, {key: values[key] for key in values.keys() - tensors.keys()})

    def save_block(self, index: int, weights: Mapping[str, Weight], exact: Tensor, rounded: Tensor) -> None:
        for name, weight in weights.items():
            self.save_matrix(name, weight)
        self._save("state", {"blocks": torch.tensor(index + 1), "exact": exact, "rounded": rounded})

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def __getitem__(self, name: str) -> Weight:
        if not (saved := self._read(MATRIX + name)):
            raise KeyError(name)
        if "floats" in saved:
            return saved["floats"]
        facts = self._facts(MATRIX + name)
        facts["table"] = facts["table"] and tuple(facts["table"])
        return QuantizedWeight(**saved, **facts)  # type: ignore[arg-type]

    def __contains__(self, name: object) -> bool:
        return self._path(f"{MATRIX}{name}").exists()

    def __iter__(self) -> Iterator[str]:
        return (path.stem.removeprefix(MATRIX) for path in self.folder.glob(f"{MATRIX}*.safetensors"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _is_usable(self) -> bool:
        try:
            for path in self.folder.glob("*.safetensors"):
                load_file(path)
            return (self.folder / "job.json").read_bytes() == self._job
        except (OSError, SafetensorError):
            return False

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _read(self, name: str) -> dict[str, Tensor]:
        return load_file(self._path(name)) if self._path(name).exists() else {}

    def _facts(self, name: str) -> dict[str, Any]:
        with safe_open(self._path(name), "pt") as file:
            return json.loads(file.metadata()["facts"])

    def _save(self, name: str, tensors: Mapping[str, Tensor], facts: Mapping[str, Any] | None = None) -> None:
        on_cpu = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
        self._write(self._path(name).name, save(on_cpu, {"facts": json.dumps(facts)}))

    def _write(self, name: str, data: bytes) -> None:
        part = self.folder / "part"
        try:
            with part.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            part.replace(self.folder / name)
        finally:
            part.unlink(missing_ok=True)
