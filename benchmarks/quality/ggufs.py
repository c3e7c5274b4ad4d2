"""Has each program quantize one model to GGUF, and llama.cpp score the files."""

import math
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.peer import VERSION
from benchmarks.quality.llama_cpp import LlamaCpp
from benchmarks.quality.texts import WINDOW, Texts
from benchmarks.quality.work import kept_file, kept_json, kept_text, quantize
from halfbyte.loaders.sources.gguf.header import read_header

BY_SIZE, SIZED_AS = "target-bits", "Q4_K_M"  # our choice of types, and the peer's file whose size it gets


@dataclass(frozen=True, slots=True)
class Comparison:
    name: str
    model: Path
    texts: Texts
    llama_cpp: LlamaCpp
    work: Path

    def measure(self, side: str, file_type: str) -> None:
        kept_json(self._result(side, file_type), partial(self._measure, side, file_type))

    def forget_ours(self, file_type: str) -> None:
        self._result("ours", file_type).unlink(missing_ok=True)
        if (folder := self._folder / f"ours-{file_type}").exists():
            shutil.rmtree(folder)

    @property
    def _folder(self) -> Path:
        return self.work / self.name / self.texts.digest

    def _result(self, side: str, file_type: str) -> Path:
        return self.work / "results" / f"{self.name}-{self.texts.digest}-{side}-{file_type}.json"

    def _measure(self, side: str, file_type: str) -> dict[str, Any]:
        path = self._folder / f"{side}-{file_type}" / "model.gguf"
        made = self._make_ours(file_type, path) if side == "ours" else self._make_peers(file_type, path)
        scores = {
            test: kept_json(path.with_name(f"{test}.json"), partial(self._score, path, test))
            for test in self.texts.tests
        }
        return {
            **{
                "part": "gguf",
                "model": self.name,
                "texts": self.texts.digest,
                "side": side,
                "type": file_type,
            },
            "size_bytes": path.stat().st_size,
            "parameters": sum(math.prod(entry.shape) for entry in read_header(path).tensors.values()),
            "scores": scores,
            "llama_cpp": VERSION,
            **made,
        }

    def _make_peers(self, file_type: str, path: Path) -> dict[str, Any]:
        def make(out: Path) -> None:
            weigh = partial(self.llama_cpp.importance_matrix, self._floats(), self._calibration(), windows)
            self.llama_cpp.quantize(self._floats(), kept_file(matrix, weigh), file_type, out)

        matrix, windows = self._folder / "imatrix.gguf", self.texts.windows
        kept_file(path, make)
        return {}

    def _make_ours(self, file_type: str, path: Path) -> dict[str, Any]:
        choice = ("--target-bits", self._peers_bits()) if file_type == BY_SIZE else ("--type", file_type)
        text = "--calibration", self._calibration(), "--windows", self.texts.windows, "--window", WINDOW
        return quantize(self.model, path, self.llama_cpp.threads, "--format", "gguf", *choice, *text)

    def _peers_bits(self) -> float:
        peer = kept_json(self._result("peer", SIZED_AS), partial(self._measure, "peer", SIZED_AS))
        return math.floor(8e4 * peer["size_bytes"] / peer["parameters"]) / 1e4

    def _score(self, path: Path, test: str) -> dict[str, float]:
        def predict(out: Path) -> None:
            self.llama_cpp.base_logits(self._floats(), self.texts.tests[test], self.texts.test_windows, out)

        kept_text(self._folder / f"{test}.txt", self.texts.tests[test])  # for whoever wants to read it
        return self.llama_cpp.score(path, kept_file(self._folder / f"{test}.logits", predict))

    def _floats(self) -> Path:
        return kept_file(self.work / self.name / "f16.gguf", partial(self.llama_cpp.convert, self.model))

    def _calibration(self) -> Path:
        return kept_text(self._folder / "calibration.txt", self.texts.calibration)
