"""What a quantization has finished so far, on disk, so that a run that is killed can go on from there."""

import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from halfbyte.kernels.weight import QuantizedWeight

logger = logging.getLogger(__name__)

VERSION = 1  # of the files and of the method: blocks from two methods must not be mixed


class SavedWork(Mapping[str, QuantizedWeight]):
    """The finished linears by name, read when asked for. Each file appears whole or not at all.

    job.json            the model, settings and text that the rest belongs to
    tokens.safetensors  the calibration windows
    NAME.safetensors    one linear
    state.safetensors   how many blocks are finished, and the activations that enter the next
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

    def state(self) -> tuple[int, Tensor, Tensor] | None:
        """The count of finished blocks, and the float and the quantized model's activations after them."""
        saved = self._read("state")
        return (int(saved["blocks"]), saved["exact"], saved["rounded"]) if saved else None

    def save_block(
        self, index: int, weights: Mapping[str, QuantizedWeight], exact: Tensor, rounded: Tensor
    ) -> None:
        for name, weight in weights.items():
            sizes = torch.tensor([weight.bits, weight.in_features, weight.group_size])
            tensors = {
                "codes": weight.codes,
                "scales": weight.scales,
                "zeros": weight.zero_points,
                "sizes": sizes,
            }
            self._save(name, tensors | ({} if weight.group_index is None else {"groups": weight.group_index}))
        self._save("state", {"blocks": torch.tensor(index + 1), "exact": exact, "rounded": rounded})

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def __getitem__(self, name: str) -> QuantizedWeight:
        if not (saved := self._read(name)):
            raise KeyError(name)
        bits, inputs, size = saved["sizes"].tolist()
        return QuantizedWeight(
            saved["codes"], saved["scales"], saved["zeros"], bits, inputs, size, saved.get("groups")
        )

    def __iter__(self) -> Iterator[str]:
        names = (path.stem for path in self.folder.glob("*.safetensors"))
        return (name for name in names if name not in ("tokens", "state"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _is_usable(self) -> bool:
        try:
            for path in self.folder.glob("*.safetensors"):
                load_file(path)
            return (self.folder / "job.json").read_bytes() == self._job
        except (OSError, SafetensorError):
            return False

    def _read(self, name: str) -> dict[str, Tensor]:
        path = self.folder / f"{name}.safetensors"
        return load_file(path) if path.exists() else {}

    def _save(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        self._write(f"{name}.safetensors", save({key: t.cpu().contiguous() for key, t in tensors.items()}))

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
