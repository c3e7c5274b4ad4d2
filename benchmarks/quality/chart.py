"""Draws divergence against file size as an SVG, with a panel for each model."""

import math
from collections.abc import Mapping
from html import escape

from benchmarks.quality.ggufs import BY_SIZE
from benchmarks.quality.report import Files, mean_divergence

PANEL_WIDTH, PANEL_HEIGHT, COLUMNS, LEGEND_HEIGHT = 420, 300, 2, 30
LEFT, RIGHT, TOP, BOTTOM = 62, PANEL_WIDTH - 16, 30, PANEL_HEIGHT - 46  # of the plot in its panel
SIDES = {"peer": ("llama-quantize", "#b3591a"), "ours": ("halfbyte", "#14998a")}
LEAST_DIVERGENCE = 1e-6  # llama-perplexity prints no less, and 0 has no logarithm


def size_chart(models: Mapping[str, Files]) -> str:
    shapes = ['<rect width="100%" height="100%" fill="#fff"/>']
    for index, (side, (name, _)) in enumerate(SIDES.items()):
        shapes += [
            _marker(LEFT + 130 * index, 16, side, ""),
            _text(LEFT + 130 * index + 10, 20, name, "start"),
        ]
    shapes += [_marker(LEFT + 230, 16, "ours", BY_SIZE), _text(LEFT + 240, 20, f"--{BY_SIZE}", "start")]
    for index, (model, files) in enumerate(models.items()):
        row, column = divmod(index, COLUMNS)
        corner = f"{column * PANEL_WIDTH} {LEGEND_HEIGHT + row * PANEL_HEIGHT}"
        shapes += [f'<g transform="translate({corner})">', *_panel(model, files), "</g>"]
    height = LEGEND_HEIGHT + PANEL_HEIGHT * math.ceil(len(models) / COLUMNS)
    size = f'width="{PANEL_WIDTH * min(COLUMNS, len(models))}" height="{height}"'
    style = 'font-family="sans-serif" font-size="12" fill="#222"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *shapes, "</svg>\n"])


def _panel(model: str, files: Files) -> list[str]:
    points = {
        key: (result["size_bytes"] / 1e6, max(mean_divergence(result), LEAST_DIVERGENCE))
        for key, result in files.items()
    }
    sizes, divergences = zip(*points.values(), strict=True)
    margin = max(0.12 * (max(sizes) - min(sizes)), 0.01 * max(sizes))
    least, most, low, high = (
        min(sizes) - margin,
        max(sizes) + margin,
        min(divergences) / 1.5,
        max(divergences) * 1.5,
    )

    def x_of(size: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (size - least) / (most - least), 1)

    def y_of(divergence: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * math.log(divergence / low) / math.log(high / low), 1)

    middle = (LEFT + RIGHT) / 2
    shapes = [
        _text(middle, TOP - 10, model, extra='font-weight="bold"'),
        _text(middle, BOTTOM + 34, "File size, MB"),
        _text(-(TOP + BOTTOM) / 2, 16, "KL divergence", extra='transform="rotate(-90)"'),
    ]
    for tick in _round_numbers(low, high):
        line = f'<path d="M{LEFT} {y_of(tick)}H{RIGHT}" stroke="#e4e4e4"/>'
        shapes += [line, _text(LEFT - 6, y_of(tick) + 4, f"{tick:g}", "end")]
    step = _round_numbers((most - least) / 7, most - least)[0]
    for index in range(math.ceil(least / step), math.floor(most / step) + 1):
        shapes.append(_text(x_of(index * step), BOTTOM + 16, f"{index * step:g}"))
    shapes.append(f'<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" stroke="#222" fill="none"/>')

    placed = {key: (x_of(size), y_of(divergence)) for key, (size, divergence) in points.items()}
    for (side, file_type), (x, y) in placed.items():
        # A stem joins the two files of a type, and the higher one bears its name.
        other = placed.get(("peer" if side == "ours" else "ours", file_type))
        if other and side == "peer":
            shapes.insert(0, f'<path d="M{x} {y}L{other[0]} {other[1]}" stroke="#aaa"/>')
        if file_type != BY_SIZE and (other is None or y <= other[1]):
            shapes.append(_text(x, y - 9, file_type, extra='font-size="10"'))
        shapes.append(_marker(x, y, side, file_type))
    return shapes


def _round_numbers(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    return [each for power in powers for digit in (1, 2, 5) if low <= (each := digit * 10.0**power) <= high]


def _marker(x: float, y: float, side: str, file_type: str) -> str:
    colour = SIDES[side][1]
    if file_type == BY_SIZE:
        return f'<path d="M{x} {y}m0 -6l6 6l-6 6l-6 -6z" fill="#fff" stroke="{colour}" stroke-width="2"/>'
    if side == "peer":
        return f'<path d="M{x} {y}m-4 -4h8v8h-8z" fill="{colour}"/>'
    return f'<circle cx="{x}" cy="{y}" r="4.5" fill="{colour}"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle", extra: str = "") -> str:
    attributes = f'x="{x:g}" y="{y:g}" text-anchor="{anchor}" {extra}'.rstrip()
    return f"<text {attributes}>{escape(text)}</text>"
