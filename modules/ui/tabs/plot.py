"""The plot of speed against context length. Gradio's own plots would import pandas on the server's loop."""

import math
from collections.abc import Sequence
from html import escape

from halfbyte.modules.chat.account import Speed

SERIES = 6  # colours in the style sheet; the models that were used last get them


def speed_plot(speeds: Sequence[Speed]) -> str:
    """An SVG placed in percentages, so that it fits any width while its text keeps its size."""
    if not speeds:
        return '<p class="quiet">Nothing yet. Each reply in Chat, Notebook or Compare adds a dot.</p>'
    models = list(dict.fromkeys(speed.model for speed in reversed(speeds)))[:SERIES]
    speeds = [speed for speed in speeds if speed.model in models]
    across = axis(max(speed.context_tokens for speed in speeds))
    up = axis(max(speed.tokens_per_second for speed in speeds))
    parts = [
        f'<text x="{tick / across[-1]:.2%}" y="100%" dy="20" text-anchor="middle">{tick:,}</text>'
        for tick in across
    ]
    for tick in up:
        y = f"{1 - tick / up[-1]:.2%}"
        parts.append(f'<line x2="100%" y1="{y}" y2="{y}"/>')
        parts.append(f'<text x="-8" y="{y}" dy="4" text-anchor="end">{tick:,}</text>')
    parts += [
        f'<circle class="series{models.index(speed.model)}" r="4.5" '
        f'cx="{speed.context_tokens / across[-1]:.2%}" '
        f'cy="{1 - speed.tokens_per_second / up[-1]:.2%}"><title>{escape(speed.model)}: '
        f"{speed.tokens_per_second:.1f} tokens/s at {speed.context_tokens:,} tokens</title></circle>"
        for speed in speeds
    ]
    parts.append('<text x="-36" y="-16">tokens/s</text>')
    parts.append('<text x="50%" y="100%" dy="40" text-anchor="middle">tokens of context</text>')
    legend = "".join(
        f'<li><i class="series{index}"></i>{escape(model)}</li>' for index, model in enumerate(models)
    )
    return (
        f'<figure class="plot"><svg role="img" aria-label="Tokens a second against context length">'
        f"{''.join(parts)}</svg><ul>{legend}</ul></figure>"
    )


def axis(highest: float) -> list[int]:
    """Up to six round ticks, from 0 to `highest` or beyond."""
    scale = 10 ** max(0, math.floor(math.log10(max(highest, 1) / 5)))
    step = next(scale * factor for factor in (1, 2, 5, 10) if 5 * scale * factor >= highest)
    return [step * index for index in range(max(1, math.ceil(highest / step)) + 1)]
