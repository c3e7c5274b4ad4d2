"""Learns the form of a model's replies from what its template writes for made-up ones."""

import re
from typing import TYPE_CHECKING

from halfbyte.modules.engine.reply import marks, probes
from halfbyte.modules.engine.reply.call_learning import learn_calls
from halfbyte.modules.engine.reply.form import Form, Thought
from halfbyte.modules.engine.reply.marks import Alphabet, Mark, Slot, is_tag, solid
from halfbyte.modules.engine.reply.patterns import LOOSE_CLOSES, LOOSE_OPENS
from halfbyte.modules.engine.reply.probes import TEXT, THOUGHT, Probes, Render

if TYPE_CHECKING:
    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

# An added token of another shape may hold part of a mark, or more than one, and is read as its text.
BRACKETED = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")

# For templates that show no past thought.
USUAL_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))

# Harmony's template shows one of several ways that its models write.
HARMONY_OPENS = ("<|channel|>commentary<|message|>", "<|channel|>final <|constrain|> json<|message|>")


def learn(render: Render, tokenizer: "Tokenizer", template: str, *, with_calls: bool) -> Form:
    added = tokenizer.backend.get_added_tokens_decoder()
    tokens = {
        token.content: token_id
        for token_id, token in added.items()
        if (is_tag(token.content) if token.special else BRACKETED.fullmatch(token.content))
    }
    probe = Probes(render, tokenizer, tokens)
    plain = probe.reply(probes.answer(TEXT))
    opening, ending = _around(plain, TEXT)
    thought, after_thought = _thought(probe, opening)
    if thought is None and template:
        known = [tags for tags in USUAL_TAGS if tags[1] in tokens or any(tag in template for tag in tags)]
        thought = Thought((known[0][0], "\n"), ("\n", known[0][1], "\n\n")) if known else None
    if thought:
        opening = marks.without_start(marks.without_start(opening, thought.opens), thought.closes)
    opens = [each for each in (after_thought, opening) if solid(each)]
    ends = [probe.until_end(ending)]
    if thought and not thought.tags:
        ends.append(thought.closes)
        if "<|channel|>" in thought.opens:
            opens += map(probe.atoms, HARMONY_OPENS)
    calls = learn_calls(probe, thought, opens, ends, ending) if with_calls else None
    frame = (marks.spelled(opens[0]), marks.spelled(ends[-1])) if opens else ("", "")

    special = {text for text, token in tokens.items() if token in tokenizer.special_ids}
    # Special tokens are hidden anyway. Only those with words between them need reading.
    ends = [each for each in map(marks.stripped, ends) if each[:1] and each[0] in special]
    ends = [each for each in ends if not special.issuperset(solid(each))]
    used: list[Mark] = [*opens, *ends, *((thought.opens, thought.closes) if thought else ())]
    if calls:
        used += [(LOOSE_OPENS, LOOSE_CLOSES), *calls.heads, *calls.heads_in_text, *calls.joins, *calls.ends]
        if pairs := calls.pairs:
            used += [pairs.string.before, pairs.string.after, pairs.other.before, pairs.other.after]
    alphabet = Alphabet({atom: tokens[atom] for mark in used for atom in mark if atom in tokens})
    return Form(alphabet, thought, marks.distinct(opens), marks.distinct(ends), calls, frame)


def _around(mark: Mark, word: str | Slot) -> tuple[Mark, Mark]:
    return (mark[: mark.index(word)], mark[mark.index(word) + 1 :]) if word in mark else ((), ())


def _thought(probe: Probes, opening: Mark) -> tuple[Thought | None, Mark]:
    """The thought's marks, and what opens a text after it. `opening` opens a text with no thought."""
    opens, rest = _around(probe.reply(probes.answer(TEXT, thought=THOUGHT)), THOUGHT)
    gap = _around(rest, TEXT)[0]
    if only_with_calls := not solid(gap):
        opens, rest = _around(probe.reply(probes.answer("", probes.call(), thought=THOUGHT)), THOUGHT)
        gap = _around(rest, Slot.NAME)[0]
    if not solid(gap):
        return None, ()
    if not solid(opens):  # the generation prompt opens it
        prompt = marks.without_start(probe.prompts[0], probe.header)
        is_own = solid(prompt) and not marks.shared_start(prompt, gap)
        opens = (
            marks.without_space(prompt, prompt[:1])
            if is_own
            else (*filter(is_tag, solid(probe.header)[-1:]), *opens)
        )
    if not solid(opens):
        return None, ()
    if is_tag(solid(opens)[0]):
        opens = marks.without_space(opens, opens[:1])
    if only_with_calls or _are_a_pair(solid(opens)[-1], solid(gap)[0]):
        closes, after = marks.cut(gap, 1)
        space = after[:1] if after[:1] and marks.is_space(after[0]) else ()
        return Thought(opens, closes + space), () if only_with_calls else after[len(space) :]
    closes = marks.without_space(marks.without_end(gap, opening)[::-1], opening[:1])[::-1]
    return Thought(opens, closes if solid(closes) else gap), ()


def _are_a_pair(opens: marks.Atom, closes: marks.Atom) -> bool:
    if not (is_tag(opens) and is_tag(closes)):
        return False
    first, second = (re.sub(r"/|\||start|begin|end", "", str(each).lower()) for each in (opens, closes))
    return first == second
