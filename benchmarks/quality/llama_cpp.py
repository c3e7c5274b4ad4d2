"""What llama.cpp's unmodified programs do here: convert, weigh, quantize and score."""

import json
import re
import shutil
import struct
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np

from benchmarks.programs import output_of
from benchmarks.quality.texts import WINDOW
from halfbyte.loaders.sources.gguf.header import read_header

PROGRAMS = ("llama-quantize", "llama-imatrix", "llama-perplexity", "llama-tokenize")
MARK = "\x01"  # takes the place of a control token's first character
LOGITS_HEADER = struct.Struct("<8s3i")  # a name, the window, the vocabulary's size, the count of windows


@dataclass(frozen=True, slots=True)
class LlamaCpp:
    source: Path
    binaries: Path
    threads: int

    def convert(self, model: Path, out: Path) -> None:
        converter = self.source / "convert_hf_to_gguf.py"
        with TemporaryDirectory(dir=out.parent) as folder:
            readable = _for_converter(model, Path(folder, model.name))
            output_of(sys.executable, converter, readable, "--outtype", "f16", "--outfile", out)

    def importance_matrix(self, floats: Path, text: Path, windows: int, out: Path) -> None:
        flags = "--parse-special", "--process-output", "--no-ppl", "--chunks", windows
        self._run("llama-imatrix", floats, "-f", text, *flags, "-o", out)
        if (seen := read_header(out).metadata.integer("imatrix.chunk_count")) != windows:
            raise SystemExit(f"llama-imatrix read {seen} windows of {text}, and not {windows}")

    def quantize(self, floats: Path, matrix: Path, file_type: str, out: Path) -> None:
        output_of(self.binaries / "llama-quantize", "--imatrix", matrix, floats, out, file_type, self.threads)

    def base_logits(self, floats: Path, text: str, windows: int, out: Path) -> None:
        """Saves the float model's predictions, with the tokens on which every other file is then scored.

        llama-perplexity spells out control tokens as text, and has no flag against that. So it gets a copy
        of the model in which those of the text are user-defined, under spellings that it does not know.
        """
        controls = {
            spelling: token for spelling, token in _control_tokens(floats).items() if spelling in text
        }
        for spelling in controls:
            text = text.replace(spelling, MARK + spelling[1:])
        with TemporaryDirectory(dir=out.parent) as folder:
            model, prompt = Path(folder, "respelled.gguf") if controls else floats, Path(folder, "text.txt")
            if controls:
                _respell(shutil.copyfile(floats, model), list(controls.values()))
            prompt.write_bytes(text.encode())
            self._run(
                "llama-perplexity", model, "-f", prompt, "--chunks", windows, "--kl-divergence-base", out
            )
        tokens = scored_tokens(out)
        if len(tokens) != windows * WINDOW:
            raise SystemExit(f"llama-perplexity read {len(tokens)} tokens, and not {windows * WINDOW}")
        if controls and not set(controls.values()) & set(tokens):
            raise SystemExit(f"llama-perplexity did not match the control tokens of {floats}")

    def score(self, model: Path, base: Path) -> dict[str, float]:
        return read_score(
            self._run("llama-perplexity", model, "--kl-divergence-base", base, "--kl-divergence")
        )

    def _run(self, program: str, model: Path, *flags: object) -> str:
        # By default, a backslash in the code would be read as an escape.
        common = "-c", WINDOW, "-b", WINDOW, "-t", self.threads, "-ngl", 0, "--no-escape"
        return output_of(self.binaries / program, "-m", model, *common, *flags)


def read_score(output: str) -> dict[str, float]:
    divergence = re.search(r"Mean +KLD: +(-?[\d.]+) \S+ +([\d.]+)", output)
    ratio = re.search(r"Mean PPL\(Q\)/PPL\(base\) +: +([\d.]+)", output)
    if not divergence or not ratio:  # it also exits with 0 when it cannot use the base
        raise SystemExit(f"llama-perplexity gave no divergence:\n{output[-2000:]}")
    return {"kl": float(divergence[1]), "kl_error": float(divergence[2]), "perplexity_ratio": float(ratio[1])}


def scored_tokens(base: Path) -> list[int]:
    with base.open("rb") as file:
        _, window, _, windows = LOGITS_HEADER.unpack(file.read(LOGITS_HEADER.size))
        return np.fromfile(file, "<i4", window * windows).tolist()


def _for_converter(model: Path, spare: Path) -> Path:
    """The converter needs GPT-NeoX's `rotary_pct`, which transformers renames in a config of a known type."""
    config = json.loads((model / "config.json").read_text())
    if config.pop("model_type", None) != "gpt_neox":
        return model
    spare.mkdir()
    for path in model.iterdir():
        if path.name != "config.json":
            (spare / path.name).symlink_to(path.resolve())
    (spare / "config.json").write_text(json.dumps(config))
    return spare


def _control_tokens(model: Path) -> dict[str, int]:
    metadata = read_header(model).metadata
    tokens = zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"], strict=True)
    return {text: token for token, (text, kind) in enumerate(tokens) if kind == gguf.TokenType.CONTROL}


def _respell(model: Path, tokens: list[int]) -> None:
    reader = gguf.GGUFReader(model, "r+")
    texts, types = (reader.fields[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    for token in tokens:
        texts.parts[texts.data[token]][0] = ord(MARK)
        types.parts[types.data[token]][0] = gguf.TokenType.USER_DEFINED
    reader.data.flush()
