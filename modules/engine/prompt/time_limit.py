"""Stops a template that runs too long."""

import contextlib
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

TEMPLATE_SECONDS = 5.0  # of processor time


class OutOfTime(BaseException):
    """No handler of a template's own failures takes it, so nothing else is tried."""


@contextlib.contextmanager
def time_limit() -> Iterator[None]:
    """Jinja's sandbox bounds one loop but not loops within loops, so a template's lines are traced."""
    deadline = 0.0  # from the template's first line

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal deadline
        if frame.f_code.co_filename != "<template>":
            return None
        deadline = deadline or time.thread_time() + TEMPLATE_SECONDS
        if time.thread_time() > deadline:
            raise OutOfTime(f"it ran for over {TEMPLATE_SECONDS:g} seconds")
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)
