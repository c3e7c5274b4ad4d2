"""The GGUFs that llama.cpp's own tools wrote, with their expected logits. They lie outside the repository."""

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from tests.shared import shared_path

CONTEXT = 256
# The worst error and the root mean square, as fractions of the largest logit.
EXACT, ROUNDED_ACTIVATIONS = (4e-3, 1.2e-3), (8e-2, 2e-2)
DENSE_FAMILIES = ("llama", "qwen2", "qwen3")  # tests/loaders/families/ runs the others


@dataclass(frozen=True)
class Case:
    path: Path
    expected_path: Path
    architecture: str
    family: str

    @property
    def expected(self):
        return load_file(self.expected_path)

    def check(self, logits, limits):
        expected = self.expected["logits"]
        errors = (logits.cpu() - expected) / expected.abs().max()
        assert errors.abs().max() < limits[0]
        assert errors.square().mean().sqrt() < limits[1]


CASES = {
    case["case"]: Case(
        folder / case["path"],
        folder / "expected" / f"{case['expected']}.safetensors",
        case["architecture"],
        case["family"],
    )
    for folder in map(shared_path, ("gguf", "families"))
    for case in json.loads((folder / "manifest.json").read_text())
    if case["format"] == "gguf"
}
RUNNING = [name for name, case in CASES.items() if case.family in DENSE_FAMILIES]
