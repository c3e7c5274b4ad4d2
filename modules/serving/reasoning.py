"""Splits a reply into the model's reasoning and its answer."""

import re
from dataclasses import dataclass

REASONING_START = re.compile(r"\s*<(think|thinking|reasoning)>")


@dataclass(frozen=True, slots=True)
class ReasoningSplit:
    reasoning: str
    answer: str
    thinking: bool = False  # the reasoning has not ended


def split_reasoning(text: str) -> ReasoningSplit:
    """Splits a reply into its reasoning and its answer.

    Some templates write the opening tag themselves, so a closing tag on its own line counts too.
    """
    if opening := REASONING_START.match(text):
        reasoning, closing, answer = text[opening.end() :].partition(f"</{opening[1]}>")
        return ReasoningSplit(reasoning.strip(), answer.lstrip(), not closing)
    reasoning, closing, answer = text.partition("\n</think>")
    if closing and "<think>" not in reasoning:
        return ReasoningSplit(reasoning.strip(), answer.lstrip())
    return ReasoningSplit("", text)
