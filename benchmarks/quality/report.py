"""Results from any number of runs, as Markdown tables."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any

from benchmarks.quality.ggufs import BY_SIZE, SIZED_AS
from benchmarks.quality.gptq import METHODS
from benchmarks.quality.texts import TESTS

Result = dict[str, Any]
Files = dict[tuple[str, str], Result]  # one model's, by side and type


def read_results(folders: Iterable[Path]) -> list[Result]:
    """Of two files with one name, the later folder's counts."""
    paths = {path.name: path for folder in folders for path in folder.glob("*.json")}
    return [json.loads(paths[name].read_text()) for name in sorted(paths) if not name.startswith("partial-")]


def by_model(results: Sequence[Result]) -> dict[str, Files]:
    """A model that was measured on two sets of texts is listed twice, so that no ratio mixes them."""
    groups: dict[tuple[str, str], Files] = defaultdict(dict)
    for result in results:
        if result["part"] == "gguf":
            groups[result["model"], result["texts"]][result["side"], result["type"]] = result
    models = [model for model, _ in groups]
    return {
        model if models.count(model) == 1 else f"{model}, texts {texts}": files
        for (model, texts), files in groups.items()
    }


def mean_divergence(result: Result) -> float:
    return mean(result["scores"][test]["kl"] for test in TESTS)


def gguf_table(results: Sequence[Result]) -> str:
    rows, ratios = [], defaultdict(list)
    for model, files in by_model(results).items():
        types = {file_type for _, file_type in files}
        for index, file_type in enumerate(sorted(types, key=lambda name: (name == BY_SIZE, name))):
            ours = files.get(("ours", file_type))
            peer = files.get(("peer", SIZED_AS if file_type == BY_SIZE else file_type))
            label = f"`--target-bits`, beside {SIZED_AS}" if file_type == BY_SIZE else file_type
            rows.append(["" if index else model, label, *_cells(ours, peer)])
            if ours and peer:
                kind = "size" if file_type == BY_SIZE else "type"
                ratios[kind].append(mean_divergence(ours) / mean_divergence(peer))
    if not rows:
        return ""
    titles = ["Model", "Type", "MB", *(f"KL, {test}" for test in TESTS), "Mean", "Ratio", "Worst text"]
    means = [
        f"By {kind}: {geometric_mean(found):.2f}x, the geometric mean of {len(found)}."
        for kind, found in ratios.items()
    ]
    key = " ".join(["Each cell is halfbyte / llama-quantize.", *means])
    return f"{_markdown(titles, rows, words=2)}\n\n{key}"


def _cells(ours: Result | None, peer: Result | None) -> list[str]:
    def figures(result: Result | None) -> list[str]:
        if result is None:
            return ["-"] * (len(TESTS) + 2)
        divergences = [*(result["scores"][test]["kl"] for test in TESTS), mean_divergence(result)]
        return [f"{result['size_bytes'] / 1e6:.1f}", *(f"{each:.4f}" for each in divergences)]

    cells = [f"{left} / {right}" for left, right in zip(figures(ours), figures(peer), strict=True)]
    if ours is None or peer is None:
        return [*cells, "", ""]
    if (excess := ours["size_bytes"] - peer["size_bytes"]) > 0:
        cells[0] += f" ({excess:,} bytes larger)"
    worst = max(ours["scores"][test]["kl"] / peer["scores"][test]["kl"] for test in TESTS)
    return [*cells, f"**{mean_divergence(ours) / mean_divergence(peer):.2f}**", f"{worst:.2f}"]


def gptq_table(results: Sequence[Result]) -> str:
    rows = [
        [
            *(result["model"], label, f"{result['bits']:.2f}" if "bits" in result else ""),
            *(f"{result['perplexity_ratio']:.3f}", f"{result['kl']:.4f}"),
            *(str(result.get(key, "")) for key in ("seconds", "threads")),
        ]
        for method, label in METHODS.items()
        for result in results
        if result.get("method") == method
    ]
    titles = ["Model", "Method", "Bits a weight", "Perplexity ratio", "KL", "Seconds", "Threads"]
    return _markdown(titles, rows, words=2) if rows else ""


def _markdown(titles: Sequence[str], rows: Sequence[Sequence[str]], words: int) -> str:
    """The first `words` columns are text, and the others numbers."""
    rule = "|" + "---|" * words + "--:|" * (len(titles) - words)
    header, *lines = (f"| {' | '.join(row)} |" for row in (titles, *rows))
    return "\n".join([header, rule, *lines])
