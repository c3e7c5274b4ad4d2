"""The files that the release wrote, and a comparison that lets later versions add keys."""

import json
from pathlib import Path

DATA = Path(__file__).with_name("data")
CHECKPOINTS = json.loads((DATA / "expected.json").read_text(encoding="utf-8"))


def limited_to(expected, actual):
    """`actual` without the keys that `expected` lacks, at any depth."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        return {key: limited_to(expected[key], value) for key, value in actual.items() if key in expected}
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        return list(map(limited_to, expected, actual))
    return actual


def assert_holds(actual, expected):
    assert limited_to(expected, actual) == expected
