"""Formats sizes and probabilities for people. It imports no web library, since `inspect` uses it too."""

from halfbyte.kernels.host import GIB


def size(count: int) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / 2**20:.{int(count < 2**24)}f} MiB"


def percent(probability: float) -> str:
    return "under 0.1%" if probability < 0.001 else f"{probability:.1%}"


def bar(fraction: float) -> str:
    return f'<span class="bar"><i style="width:{min(1, fraction):.1%}"></i></span>'
