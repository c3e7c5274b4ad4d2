"""Learns how a template writes calls."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from halfbyte.modules.engine.reply import marks, probes
from halfbyte.modules.engine.reply.form import CallForm, Pair, Pairs, Thought
from halfbyte.modules.engine.reply.marks import Mark, Slot, cut, is_tag, shared_start, solid, stripped
from halfbyte.modules.engine.reply.probes import KEYS, NUMBER, STRING, TEXT, Probes
from halfbyte.modules.engine.request import ToolCall

JSON_ARGUMENTS: Mark = ("{", '"', Slot.KEY, '"', ":", '"', Slot.VALUE, '"', "}")
JSON_ID = (",", '"', "id", '"', ":", '"', Slot.ID, '"')
LONGEST_END = 24  # atoms; more are a turn that the template adds
HARMONY_HEADS = (
    "<|channel|>commentary to=functions.{name}{kind}<|message|>",
    " to=functions.{name}<|channel|>commentary{kind}<|message|>",
    "<|channel|>analysis to=functions.{name}{kind}<|message|>",
)
HARMONY_KINDS = (" <|constrain|> json", " json", "")


def learn_calls(
    probe: Probes,
    thought: Thought | None,
    text_opens: Sequence[Mark],
    text_ends: Sequence[Mark],
    ending: Mark,
) -> CallForm | None:
    """None if it writes them in no way that can be read back. `ending` is what follows a text."""

    def written(*calls: ToolCall, text: str = "") -> Mark:
        mark = probe.reply(probes.answer(text, *calls))
        if thought and not text:
            rest = marks.without_start(marks.without_start(mark, thought.opens), thought.closes)
            mark = mark if rest == mark else marks.without_space(rest, thought.closes)
        return tuple(Slot.NUMBER if isinstance(atom, str) and atom.isdecimal() else atom for atom in mark)

    one, pairs, arguments = written(probes.call()), None, JSON_ARGUMENTS
    if Slot.NAME not in one or Slot.VALUE not in one:
        return None
    if len(_split(one, arguments)) != 2:
        values: tuple[dict[str, object], ...] = (
            {},
            {KEYS[0]: NUMBER},
            {KEYS[0]: [NUMBER]},
            dict.fromkeys(KEYS, STRING),
        )
        if (pairs := _pairs(one, *(written(probes.call(each)) for each in values))) is None:
            return None
        is_python = pairs.quote in ("'", '"') or "'" in written(probes.call({KEYS[0]: [TEXT]}))
        pairs = replace(pairs, python=is_python)
        arguments = (*pairs.string.before, Slot.VALUE, *pairs.string.after)
    head, end, *_ = _split(one, arguments)
    if Slot.NAME not in head or Slot.NAME in end:
        return None
    ends = [_call_end(probe, end, ending)]

    heads = [head, *_other_heads(probe, head)]
    in_text = [each for each in heads if _stands_out(each)]
    with_text = _split(written(probes.call(), text=TEXT), arguments)[0]
    if TEXT in with_text and probe.until_end(gap := with_text[with_text.index(TEXT) + 1 :]) == gap:
        in_text += [gap] * (Slot.NAME in gap and solid(gap)[0] not in ("{", Slot.NAME))
    if thought and not thought.tags:
        in_text += [thought.closes + each for each in heads]

    two = _split(written(probes.call(), probes.call(index=1)), arguments)
    if len(two) == 3 and Slot.NAME in two[1] and probe.until_end(two[1]) == two[1]:
        joins = [two[1]]
        ends.insert(0, _call_end(probe, two[2], ending))
    else:
        joins = [(*ends[0], gap, *head) for gap in ("\n", ";")[: 1 + (solid(head)[0] == "{")]]
    if len(solid(last := probe.until_end(ending))) <= LONGEST_END:  # the end of a turn, if that stops nothing
        ends += [each + last for each in ends]

    rivals = [*text_opens, *([thought.opens] if thought else [])]
    rivals += [*text_ends, *(first + second for first, second in product(text_ends, rivals))]

    def triggers(own: Sequence[Mark]) -> tuple[Mark, ...]:
        return marks.distinct(filter(None, (_trigger(each, rivals) for each in own)))

    return CallForm(
        heads=_with_and_without_ids(heads),
        heads_in_text=_with_and_without_ids(in_text),
        joins=_with_and_without_ids(joins),
        ends=_with_and_without_ids(ends),
        pairs=pairs,
        triggers=triggers(heads),
        triggers_in_text=triggers(in_text),
    )


def _split(mark: Mark, part: Mark) -> list[Mark]:
    """As str.split does, whatever whitespace there is within `part`."""
    atoms, wanted = solid(mark), solid(part)
    for start in range(len(atoms)):
        if atoms[start : start + len(wanted)] == wanted:
            rest = cut(mark, start + len(wanted))[1]
            before = cut(mark[::-1], len(atoms) - start)[1][::-1]
            return [before, *_split(rest, part)]
    return [mark]


def _call_end(probe: Probes, end: Mark, ending: Mark) -> Mark:
    """Without what ends any turn."""
    own = probe.until_end(end)
    if len(own) == len(end) or len(solid(own)) > LONGEST_END:
        own = cut(end, len(solid(end)) - shared_start(end[::-1], ending[::-1]))[0]
    return cut(own, len(solid(own)))[0]


def _pairs(string: Mark, empty: Mark, number: Mark, array: Mark, two: Mark) -> Pairs | None:
    """From calls with one string, no arguments, one number, one array and two strings."""
    start = shared_start(empty, string)
    rest = len(solid(empty)) - start

    def arguments(mark: Mark) -> Mark:
        count = len(solid(mark)) - start - rest
        return stripped(cut(cut(mark, start)[1], count)[0]) if count > 0 else ()

    def pair(mark: Mark) -> Pair:
        return Pair(mark[: mark.index(Slot.VALUE)], mark[mark.index(Slot.VALUE) + 1 :])

    string, number, array, two = map(arguments, (string, number, array, two))
    if not all(Slot.VALUE in each and Slot.KEY in pair(each).before for each in (string, number)):
        return None
    if len(between := _split(two, string)) != 3:
        return None
    own, other = pair(string), pair(number)
    # One template names the value's type.
    before = (Slot.WORD if a == "number" != b else a for a, b in zip(other.before, array, strict=False))
    other = Pair(tuple(before) if len(array) > len(other.before) else other.before, other.after)
    if not other.after:
        is_quoted = len(own.after) == 1 and own.before == other.before + own.after
        return Pairs(own, other, between[1], str(own.after[0])) if is_quoted else None
    return Pairs(own, other, between[1]) if solid(own.after) else None


def _other_heads(probe: Probes, head: Mark) -> Iterator[Mark]:
    """What models write in its place."""
    if "<|channel|>" in head and "functions" in head:
        for layout, kind in product(HARMONY_HEADS, HARMONY_KINDS):
            yield probe.atoms(layout.format(name=probes.NAMES[0], kind=kind))
    if is_tag(solid(head)[0]) and solid(head)[1:2] == ("<",):  # the outer tag forgotten
        yield marks.without_space(rest := cut(head, 1)[1], rest[:1])
    if head[:2] == ("<|tool_call|>", "["):  # Granite 3.1 has that token, and spells another tag
        yield ("<tool_call>", *head[1:])
    last = solid(probe.header)[-1:]
    if last and head[head.index(Slot.NAME) - 1 :][:1] == last:  # no empty text before it
        yield head[head.index(Slot.NAME) :]


def _stands_out(head: Mark) -> bool:
    """Whether it can be told from prose and JSON."""
    first = solid(head)[0]
    return is_tag(first) or first == "<"


def _trigger(head: Mark, rivals: Sequence[Mark]) -> Mark:
    """The shortest start of it that only a call has, if there is one before the name."""
    fixed = stripped(head[: next(index for index, atom in enumerate(head) if isinstance(atom, Slot))])
    starts = [fixed[: index + 1] for index, atom in enumerate(fixed) if is_tag(atom)]
    if fixed and fixed[0] not in ("{", "[") and any(str(atom).isalpha() for atom in fixed):
        starts.append(fixed)
    return next((each for each in starts if not any(marks.starts_with(one, each) for one in rivals)), ())


def _with_and_without_ids(given: Sequence[Mark]) -> tuple[Mark, ...]:
    """A server gives calls their ids, so models often write none."""
    others = []
    for mark in given:
        if len(parts := _split(mark, JSON_ID)) == 2:
            others.append(parts[0] + parts[1])
        elif Slot.ID in mark and mark[(place := mark.index(Slot.ID)) - 2 : place - 1] == (Slot.NAME,):
            others.append(mark[: place - 1] + mark[place + 1 :])
    return marks.distinct([*given, *others])
