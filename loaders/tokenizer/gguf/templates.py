"""A GGUF's chat templates, and built-in ones for a file that has none, as Ollama's often do."""

import logging
import re
import reprlib
from collections.abc import Container
from dataclasses import dataclass

from halfbyte.loaders.tokenizer.gguf.fields import Fields

logger = logging.getLogger(__name__)

# The comment takes the newline with it, so that the template's first line is still the start of a line.
BOS_FIRST = "{{ bos_token }}{# as tokenizer.ggml.add_bos_token asks #}\n"


@dataclass(frozen=True, slots=True)
class ChatFormat:
    """How a family of models lays out a turn. ROLE stands for the speaker."""

    name: str
    markers: tuple[str, ...]  # the control tokens that give it away; the last one ends a reply
    user: tuple[str, str]  # what comes before and after the text
    assistant: tuple[str, str] | None = None  # if it differs in more than the role
    system: tuple[str, str] | None = None  # likewise
    has_system: bool = True  # otherwise the system's text joins the user's
    start: str = ""

    @property
    def template(self) -> str:
        turns = {"user": self.user, "assistant": self.assistant or self.user}
        if self.has_system:
            turns["system"] = self.system or self.user
        layouts = {role: [part.replace("ROLE", role) for part in turn] for role, turn in turns.items()}
        return (
            f"{self.start}{{% set turns = {layouts!r} %}}"
            "{% for message in messages %}"
            "{% if message.role not in turns %}{{ raise_exception('no role ' ~ message.role) }}{% endif %}"
            "{{ turns[message.role][0] ~ message.content ~ turns[message.role][1] }}"
            "{% endfor %}"
            "{% if add_generation_prompt %}{{ turns.assistant[0] }}{% endif %}"
        )


def _wide(name: str) -> str:
    return f"<\uff5c{name}\uff5c>"


BOS = "{{ bos_token }}"
# A fine-tune adds its own markers to those of its base, so the formats that fine-tunes use come first.
FORMATS = (
    ChatFormat(
        "DeepSeek",
        (_wide("User"), _wide("Assistant"), _wide("end▁of▁sentence")),
        user=(_wide("User"), ""),
        assistant=(_wide("Assistant"), _wide("end▁of▁sentence")),
        system=("", ""),
        start=BOS,
    ),
    ChatFormat(
        "Phi-4", ("<|im_start|>", "<|im_sep|>", "<|im_end|>"), ("<|im_start|>ROLE<|im_sep|>", "<|im_end|>")
    ),
    ChatFormat("ChatML", ("<|im_start|>", "<|im_end|>"), ("<|im_start|>ROLE\n", "<|im_end|>\n")),
    ChatFormat(
        "Llama 3",
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
        ("<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>"),
        start=BOS,
    ),
    ChatFormat(
        "Gemma",
        ("<start_of_turn>", "<end_of_turn>"),
        user=("<start_of_turn>user\n", "<end_of_turn>\n"),
        assistant=("<start_of_turn>model\n", "<end_of_turn>\n"),
        has_system=False,
        start=BOS,
    ),
    ChatFormat(
        "Gemma 4",
        ("<|turn>", "<turn|>"),
        user=("<|turn>ROLE\n", "<turn|>\n"),
        assistant=("<|turn>model\n", "<turn|>\n"),
        start=BOS,
    ),
    # A reply begins in the channel of final answers, so the model does not reason first.
    ChatFormat(
        "Harmony",
        ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"),
        user=("<|start|>user<|message|>", "<|end|>"),
        assistant=("<|start|>assistant<|channel|>final<|message|>", "<|end|>"),
        system=("<|start|>developer<|message|># Instructions\n\n", "<|end|>"),
    ),
    ChatFormat(
        "GLM-4",
        ("[gMASK]", "<sop>", "<|system|>", "<|assistant|>", "<|user|>"),
        ("<|ROLE|>\n", ""),
        start="[gMASK]<sop>",
    ),
    ChatFormat("Phi-4-mini", ("<|user|>", "<|assistant|>", "<|/tool|>", "<|end|>"), ("<|ROLE|>", "<|end|>")),
    ChatFormat("Phi-3", ("<|user|>", "<|assistant|>", "<|end|>"), ("<|ROLE|>\n", "<|end|>\n")),
    ChatFormat(
        "Granite",
        ("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"),
        ("<|start_of_role|>ROLE<|end_of_role|>", "<|end_of_text|>\n"),
    ),
    ChatFormat(
        "Mistral v7",
        ("[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[INST]", "[/INST]", "</s>"),
        user=("[INST]", "[/INST]"),
        assistant=("", "</s>"),
        system=("[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
        start=BOS,
    ),
    # With SentencePiece, the space that this format has after [INST] comes from the tokenizer.
    ChatFormat(
        "Mistral",
        ("[INST]", "[/INST]", "</s>"),
        user=("[INST]", "[/INST]"),
        assistant=("", "</s>"),
        has_system=False,
        start=BOS,
    ),
)


def own_templates(fields: Fields) -> dict[str, str]:
    """The file's templates by name. The usual one is "default"."""
    plain, named = fields.under("tokenizer."), fields.under("tokenizer.chat_template.")
    templates = {name: named.text(name) for name in named.names()}
    if plain.text("chat_template").strip():
        templates["default"] = plain.text("chat_template")
    # llama.cpp also takes a format's name, such as "chatml". As Jinja, that would be the whole prompt.
    if other := next((text for text in templates.values() if text.strip() and "{" not in text), None):
        logger.warning(
            "%s: ignoring the chat template %s, which is not Jinja", fields.path.name, reprlib.repr(other)
        )
    return {name: text for name, text in templates.items() if "{" in text}


def built_in_format(fields: Fields, tokens: Container[str]) -> ChatFormat | None:
    """The format whose markers the vocabulary has. A base model has its family's, but never learnt them."""
    general = fields.under("general.")
    if re.search(r"\b(base|pt)\b", f"{general.text('name')} {general.text('finetune')}", re.IGNORECASE):
        return None
    found = next((each for each in FORMATS if all(marker in tokens for marker in each.markers)), None)
    if found:
        logger.info(
            "%s has no chat template; using the built-in one for %s, whose control tokens it has",
            fields.path.name,
            found.name,
        )
    return found


def starting_with_bos(template: str, bos: str) -> str:
    """llama.cpp adds the BOS to a chat itself, so many files' templates have had theirs taken out."""
    return template if "bos_token" in template or bos in template else BOS_FIRST + template
