"""Draws speed ratios as an SVG bar chart."""

from collections.abc import Mapping

LABEL_WIDTH, BARS_WIDTH, ROW_HEIGHT, MARGIN = 420, 360, 28, 12


def ratio_chart(ratios: Mapping[str, float]) -> str:
    unit, bottom = BARS_WIDTH / max([1, *ratios.values()]), MARGIN + ROW_HEIGHT * len(ratios)
    shapes = ['<rect width="100%" height="100%" fill="#fff"/>']
    for row, (name, ratio) in enumerate(ratios.items()):
        top, length = MARGIN + ROW_HEIGHT * row, round(ratio * unit)
        shapes += [
            f'<text x="{LABEL_WIDTH - 8}" y="{top + 15}" text-anchor="end">{name}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{top}" width="{length}" height="20" rx="3" fill="#14998a"/>',
            f'<text x="{LABEL_WIDTH + length + 6}" y="{top + 15}">{ratio:.2f}x</text>',
        ]
    peer = LABEL_WIDTH + round(unit)
    shapes += [
        f'<path d="M{peer} 4V{bottom}" stroke="#222" stroke-dasharray="4 3"/>',
        f'<text x="{peer}" y="{bottom + 16}" text-anchor="middle">the faster peer</text>',
    ]
    size = f'width="{LABEL_WIDTH + BARS_WIDTH + 60}" height="{bottom + 28}"'
    style = 'font-family="sans-serif" font-size="13" fill="#222"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *shapes, "</svg>\n"])
