"""The rows of the table: a file, and the work that is timed on it."""

from dataclasses import dataclass, replace

from benchmarks.programs import GRANITE_MOE, SMOL_360M, Work

PREFILL = Work(prompt_tokens=512)
TRIAL_STEPS = 16


@dataclass(frozen=True, slots=True)
class Row:
    title: str
    model_title: str
    model: str  # a shape, or a model's name
    work: Work
    quantization: str = "Q4_K_M"
    avx2: bool = False  # holds both sides to AVX2
    experts: bool = False
    gptq: bool = False  # halfbyte runs the shape in 4 bits and groups of 128, and not the file
    weighed: bool = False  # the memory that halfbyte holds the weights in is reported
    trial_layers: int | None = None  # the peers' settings are tried on a shape that is cut to so many
    long: bool = False  # a round takes minutes, so the trials alone choose the peer's setting
    restart: bool = False  # the prompt cache on disk, against halfbyte without it and not against a peer

    @property
    def trial_work(self) -> Work:
        """A long prompt is tried on its middle quarter, where attention has its average share."""
        work = self.work
        if self.long:
            return replace(work, prompt_tokens=work.prompt_tokens // 4, depth=work.prompt_tokens * 3 // 8)
        return replace(work, new_tokens=min(work.new_tokens, max(TRIAL_STEPS, work.new_tokens // 2)))


def _both(name: str, row: Row) -> dict[str, Row]:
    """A row of decode, and the prefill that goes with it. A trial of a shape's prefill needs few layers."""
    layers = 4 if row.model.startswith("llama-") else None
    title = row.title.replace("Decode", "Prefill of 512")
    return {
        f"decode-{name}": row,
        f"prefill-{name}": replace(row, title=title, work=PREFILL, trial_layers=layers),
    }


def _small(title: str, work: Work, quantization: str = "Q4_K_M", **fields: bool) -> Row:
    return Row(title, "1.1B shape", "llama-1b", work, quantization, **fields)


SHORT, USUAL, BRISK = (Work(new_tokens=tokens) for tokens in (32, 64, 128))
MAIN_ROWS = {
    **_both("1b", _small("Decode", USUAL)),
    **_both("7b", Row("Decode", "7B shape", "llama-7b", Work(new_tokens=16), trial_layers=4)),
    **_both("360m", Row("Decode", "SmolLM2-360M", SMOL_360M, BRISK)),
    **_both("granite", Row("Decode", "Granite 3.1 1B-A400M", GRANITE_MOE, BRISK, experts=True)),
    "prefill-8k": replace(_small("Prefill of 8,192", Work(prompt_tokens=8192), long=True), trial_layers=4),
    "decode-8k": _small("Decode after 8,192", replace(SHORT, depth=8192)),
    "decode-32k": _small("Decode after 32,000, 8-bit KV", Work(new_tokens=16, depth=32000, kv_bits=8)),
    "streams": Row("16 streams, in total", "SmolLM2-360M", SMOL_360M, replace(USUAL, streams=16)),
    **_both("avx2", _small("Decode, held to AVX2", USUAL, avx2=True)),
    **{f"decode-{kind}": _small("Decode", USUAL, kind, weighed=True) for kind in ("Q2_K", "Q3_K_M")},
    "restart": Row(
        "First token of 8,000, seen before a restart", "SmolLM2-360M", SMOL_360M, Work(8000), restart=True
    ),
}
OTHER_FILES = {
    **{kind: _small("Decode", USUAL, kind) for kind in ("Q4_0", "IQ4_XS", "Q6_K", "Q8_0")},
    "gptq": _small("Decode, halfbyte on GPTQ", USUAL, "Q4_0", gptq=True),
    "qwen3-moe": Row("Decode", "Qwen3-30B-A3B shape, 12 layers", "qwen3-30b-a3b-12l", SHORT, experts=True),
    "qwen3.5": Row("Decode", "Qwen3.5 4B shape", "qwen3.5-4b", SHORT),
    "gemma3": Row("Decode", "Gemma 3 4B shape", "gemma3-4b", SHORT),
    "gpt-oss": Row(
        "Decode", "gpt-oss-20b shape, 8 layers", "gpt-oss-20b-8l", SHORT, "MXFP4_MOE", experts=True
    ),
}
ROWS = MAIN_ROWS | {
    name: row for file, decode in OTHER_FILES.items() for name, row in _both(file, decode).items()
}
