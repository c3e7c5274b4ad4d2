"""The perplexity of a model's GPTQ folders, and of rounding at load, against the float model's."""

import json
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open

from benchmarks.programs import HALFBYTE, output_of
from benchmarks.quality.texts import digest_of, without_unknowns
from benchmarks.quality.work import commit, kept_json, kept_text, quantize

BEST = "--format", "gptq", "--no-sym", "--target-bits", "4.5"
METHODS = {
    "wikitext": "`--no-sym --target-bits 4.5`, on WikiText-2's validation text",
    "own": "`--no-sym --target-bits 4.5`, on its own text",
    "defaults": "The defaults: symmetric, groups of 64, its own text",
    "nearest": "Rounding at load",
}


@dataclass(frozen=True, slots=True)
class GptqRuns:
    name: str
    model: Path
    validation: Path
    test: Path
    threads: int
    work: Path

    def measure(self, method: str) -> None:
        kept_json(self._result(method), partial(self._measure, method))

    def forget(self, method: str) -> None:
        self._result(method).unlink(missing_ok=True)
        if self._folder(method).exists():
            shutil.rmtree(self._folder(method))

    @property
    def _digest(self) -> str:
        return digest_of(self.validation.read_text("utf-8"), self.test.read_text("utf-8"))

    def _folder(self, method: str) -> Path:
        return self.work / self.name / f"gptq-{self._digest}-{method}"

    def _result(self, method: str) -> Path:
        return self.work / "results" / f"{self.name}-{self._digest}-gptq-{method}.json"

    def _calibration(self) -> Path:
        text = without_unknowns(self.validation.read_text("utf-8"))
        return kept_text(self._folder("wikitext") / "calibration.txt", text)

    def _measure(self, method: str) -> dict[str, Any]:
        if method == "nearest":
            made, scored = {"commit": commit()}, [self.model, "--gptq-bits", 4]
        else:
            out = self._folder(method) / "model"
            text = ["--calibration", self._calibration()] if method == "wikitext" else []
            choice = () if method == "defaults" else BEST
            made, scored = quantize(self.model, out, self.threads, *choice, *text), [out]
            made["bits"] = bits_a_weight(out)
        flags = "--against", self.model, "--text", self.test, "--kernels", "cpu", "--threads", self.threads
        score = json.loads(output_of(*HALFBYTE, "perplexity", *scored, *flags, "--json"))
        names = {"part": "gptq", "model": self.name, "texts": self._digest, "method": method}
        return names | {"perplexity_ratio": score["perplexity_ratio"], "kl": score["kl_divergence"]} | made


def bits_a_weight(folder: Path) -> float:
    """Of the quantized linears: their codes, scales and zero-points."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    linears = [name.removesuffix("qweight") for name in tensors if name.endswith(".qweight")]
    stored = sum(tensors[each + part].nbytes for each in linears for part in ("qweight", "qzeros", "scales"))
    return (
        8 * stored / sum(len(tensors[f"{each}g_idx"]) * tensors[f"{each}scales"].shape[1] for each in linears)
    )
