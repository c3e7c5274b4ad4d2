"""Stops a template that runs too long. Jinja's sandbox bounds one loop, but not loops within loops."""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar

from jinja2 import nodes, pass_context

TEMPLATE_SECONDS = 5.0  # of processor time
FILTER = "halfbyte check"  # no template can spell it

_deadlines: ContextVar[tuple[float, float]] = ContextVar("deadlines")  # by the wall's clock and the thread's


class OutOfTime(BaseException):
    """No handler of a template's own failures takes it, so nothing else is tried."""


@contextlib.contextmanager
def time_limit() -> Iterator[None]:
    """For all the templates that this thread runs meanwhile."""
    token = _deadlines.set((time.monotonic() + TEMPLATE_SECONDS, time.thread_time() + TEMPLATE_SECONDS))
    try:
        yield
    finally:
        _deadlines.reset(token)


def with_checks(template: nodes.Template) -> nodes.Template:
    """Every part that can repeat starts by looking at the clock."""
    for node in [*template.find_all((nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block))]:
        assert isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block)
        statement = nodes.ExprStmt(nodes.Filter(nodes.Const(None), FILTER, [], [], None, None))
        node.body.insert(0, statement.set_lineno(node.lineno))
    assert template.environment is not None
    template.set_environment(template.environment)
    return template


@pass_context  # so that Jinja does not run it once, while it compiles
def check(*_: object) -> None:
    """The thread's clock costs a system call, and is never ahead of the wall's."""
    deadlines = _deadlines.get(None)
    if deadlines and time.monotonic() > deadlines[0] and time.thread_time() > deadlines[1]:
        raise OutOfTime(f"it ran for over {TEMPLATE_SECONDS:g} seconds")
