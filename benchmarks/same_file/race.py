"""Finds the peers' fastest setting for a row, by dropping the slow ones after each pass.

The first passes are short trials of the peers alone. The rest are the rounds that count.
"""

from collections.abc import Callable, Mapping, Sequence
from statistics import mean

from benchmarks.same_file.peers import Setting

Rates = Mapping[str, float]  # of one pass, by a setting's name; 0 is a setting that failed

TRIALS = 3
# After each pass: how many settings may stay, and the share of a pass's best that each must once have had.
# The machine's drift is too large to choose by one pass.
CUTS = ((4, 0.7), (4, 0.85), (3, 0.9), (2, 0.9), (2, 0.95), (1, 0.0))


def field(
    first: Sequence[Setting],
    variants: Callable[[Setting], list[Setting]],
    passes: Sequence[Rates],
    one_finalist: bool = False,
) -> list[Setting]:
    """The settings that are left after `passes`, the fastest first.

    After the first pass, the variants of each peer's best setting join, if that is still in the race.
    """
    left = list(first)
    for index in range(len(passes)):
        places, needed = CUTS[-1 if one_finalist and index >= TRIALS - 1 else min(index, len(CUTS) - 1)]
        shares = {setting: _shares(setting, passes[: index + 1]) for setting in left}
        ranked = sorted(left, key=lambda setting: -mean(shares[setting]))
        left = [setting for setting in ranked if max(shares[setting]) >= needed][:places] or ranked[:1]
        if not index:
            leaders = {setting.peer: setting for setting in reversed(left)}
            left += [variant for leader in leaders.values() for variant in variants(leader)]
    return left


def _shares(setting: Setting, passes: Sequence[Rates]) -> list[float]:
    return [rates[str(setting)] / max(rates.values()) for rates in passes if str(setting) in rates]
