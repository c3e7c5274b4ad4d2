"""Converts a grammar and tries it out in a process of its own.

llguidance can take minutes on a large grammar, and a long chain of rules overflows its stack. In the worker,
neither could be stopped or survived.
"""

import contextlib
import graphlib
import json
import re
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance
from llguidance import gbnf_to_lark as gbnf

from halfbyte.modules.engine.sampling.schemas import enforceable, within

TRIAL_SECONDS = 5  # of processor time
STACK_BYTES = 4 * 2**20  # half of what the worker's threads have
# A space, or a new line and its indent. With less a model cannot lay JSON out as it has learnt to, and with
# no bound a small one may write whitespace until its tokens run out.
JSON_LAYOUT: Any = {"whitespace_pattern": r"\n[ \t]{0,40}| "}
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LARK = re.compile(r"^[^\S\n]*(%llguidance\b|start\s*:)", re.MULTILINE)


def tried(kind: str, text: str) -> tuple[str, list[str]]:
    """The grammar in llguidance's own form, and the keywords of its schemas that will not be enforced.

    Raises ValueError for one that is invalid or too much for it.
    """
    trial = subprocess.run(
        [sys.executable, "-P", "-m", __name__, kind, str(TRIAL_SECONDS)],
        input=text.encode(),
        capture_output=True,
    )
    if trial.returncode == -signal.SIGXCPU:
        raise ValueError(f"it takes over {TRIAL_SECONDS} seconds to compile; send a smaller one")
    if trial.returncode < 0:
        raise ValueError("its rules nest too deeply or it is too large; send a simpler one")
    if trial.returncode:
        raise ValueError(trial.stderr.decode(errors="replace"))
    grammar, left_out = json.loads(trial.stdout)
    return grammar, left_out


def gbnf_to_lark(text: str) -> str:
    """As llguidance's own function, which takes quadratic time on comments and on chains of rules."""
    rules = _Parser().parse(text)
    order = graphlib.TopologicalSorter({name: set(_references(rule)) for name, rule in rules.items()})
    with contextlib.suppress(graphlib.CycleError):  # recursive rules are no terminals, and come last
        order.prepare()
    ordered: dict[str, gbnf.RuleNode] = {}
    while ready := order.get_ready():
        ordered |= {name: rules[name] for name in ready if name in rules}
        order.done(*ready)
    ordered |= rules
    gbnf.resolve(ordered)  # it finds the terminals in one pass if each follows those that it is made of
    return "\n".join(["%llguidance {}", *map(str, rules.values())])


class _Parser(gbnf.GrammarParser):
    """Keeps no comments."""

    curr_comment: Any = property(lambda _: "", lambda _, comment: None)


def _references(node: gbnf.ASTNode) -> Iterator[str]:
    nodes = [node]
    while nodes:
        if isinstance(node := nodes.pop(), gbnf.RuleRefNode):
            yield node.name
        nodes += node.children()


def _calls(
    lark: str, roots: list[Any], values: list[Any], exact: bool, unenforced: list[str]
) -> tuple[str, set[str]]:
    """Adds the JSON values to a grammar of calls. A schema that is invalid fails only a required call."""
    rules, left_out, layout = [lark], set(unenforced), ONE_LINE if exact else JSON_LAYOUT
    for index, (root, part) in enumerate(values):
        schema = {"type": "object", **roots[root]} if part is None else within(roots[root], part)
        try:
            schema, own = enforceable(schema, layout)
        except ValueError as error:
            if exact:
                raise
            schema, own = enforceable({"type": "object"} if part is None else {}, layout)
            own.add(f"an invalid schema ({str(error).splitlines()[0][:100]})")
        rules.append(f"json_{index}: %json {json.dumps(schema)}")
        left_out |= own
    return "\n".join(rules), left_out


def _try(kind: str, text: str) -> str:
    left_out: set[str] = set()
    if kind == "json_schema":
        schema, left_out = enforceable(json.loads(text), JSON_LAYOUT)
        grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema))
    elif kind == "regex":
        grammar = llguidance.LLMatcher.grammar_from_regex(text)
    else:
        if kind == "calls":
            text, left_out = _calls(**json.loads(text))
        grammar = llguidance.LLMatcher.grammar_from_lark(text if LARK.search(text) else gbnf_to_lark(text))
    # Its errors are left to the worker, which has the model's vocabulary.
    llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
    return json.dumps([grammar, sorted(left_out)])


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[2]), resource.getrlimit(resource.RLIMIT_CPU)[1]))
    threading.stack_size(STACK_BYTES)
    outcome = ThreadPoolExecutor().submit(_try, sys.argv[1], sys.stdin.buffer.read().decode())
    if error := outcome.exception():  # the converter raises plain Exceptions
        sys.exit(str(error))
    sys.stdout.buffer.write(outcome.result().encode())
