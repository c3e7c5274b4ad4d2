"""What a request's replies are held to, in the model's tokens. All of its choices share it."""

from typing import TYPE_CHECKING

from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.reply.form import Form
from halfbyte.modules.engine.reply.grammar import call_grammar
from halfbyte.modules.engine.reply.marks import Mark, is_space, is_tag, spelled, stripped
from halfbyte.modules.engine.request import Chat, Request
from halfbyte.modules.engine.sampling.grammars import Grammars, Matcher

if TYPE_CHECKING:
    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer


class Plan:
    def __init__(
        self, request: Request, form: Form | None, tokenizer: "Tokenizer | None", grammars: Grammars
    ) -> None:
        self._form, self._tokenizer, self._grammars = form, tokenizer, grammars
        self.warnings: list[str] = []
        self.end_ids = sorted(tokenizer.eos_ids) if tokenizer else []
        self.answer: Matcher | None = None  # what must follow any thought
        self.calls: Matcher | None = None  # what must follow the start of a call
        self.rules_thought = False  # `answer` is of the whole reply
        self.budget: int | None = None
        self.opens: tuple[int, ...] = ()  # a thought, where one may come before `answer`
        self.closes: tuple[int, ...] = ()
        self.gap: tuple[int, ...] = ()  # between a thought and an answer
        self.text_opens: tuple[int, ...] = ()
        chat, grammar = request.prompt, request.grammar
        if form is None or not isinstance(chat, Chat):
            self.answer = grammars.compile(grammar) if grammar else None
        else:
            self._plan_chat(chat, request, form)
        self.warnings += [note for each in (self.answer, self.calls) if each for note in each.warnings]

    def call_tokens(self, text: str) -> list[int]:
        """The start of a call, as the grammar of calls wants it."""
        assert self._form is not None
        tokens = []
        for part in filter(None, self._form.alphabet.split(text)):
            token = self._special_token(part)
            tokens += self._grammars.spell(part) if token is None else [token]
        return tokens

    def _plan_chat(self, chat: Chat, request: Request, form: Form) -> None:
        grammar, required = request.grammar, chat.tool_choice.required
        if form.calls and required:
            self.answer = self._grammars.compile(call_grammar(form.calls, chat, self._whole_token))
        elif grammar:
            self.answer = self._grammars.compile(grammar)
            self.text_opens = self._tokens(form.text_opens[0]) if form.text_opens else ()
        if (
            form.calls
            and not required
            and (not grammar or (grammar.kind == "json_schema" and form.calls.triggers))
        ):
            try:
                calls = call_grammar(form.calls, chat, self._special_token)
                self.calls = self._grammars.compile(calls, by_text=True)
            except RequestError as error:
                self.warnings.append(f"{error}; calls are read, but not held to their schemas")
        if not (thought := form.thought):
            return
        self.budget = 0 if chat.thinks is False else chat.reasoning_budget
        if self.answer or self.budget is not None:
            self.closes = self._tokens(_up_to_tag(thought.closes))
            self.gap = self._tokens(thought.closes[-1:]) if is_space(thought.closes[-1]) else ()
        if grammar and not required:
            is_plain = chat.inline_reasoning and not chat.think_tags  # the text must match, thought and all
            self.rules_thought = is_plain or spelled(stripped(thought.closes)) in grammar.text
        if self.answer and self.budget != 0 and not self.rules_thought:
            self.opens = self._tokens(_up_to_tag(thought.opens))

    def _special_token(self, spelling: str) -> int | None:
        assert self._form is not None and self._tokenizer is not None
        token = self._form.alphabet.ids.get(spelling)
        return token if token in self._tokenizer.special_ids else None

    def _whole_token(self, spelling: str) -> int | None:
        assert self._form is not None
        token = self._form.alphabet.ids.get(spelling)
        return token if token is not None and self._grammars.is_special(token) else None

    def _tokens(self, mark: Mark) -> tuple[int, ...]:
        tokenizer, text = self._tokenizer, spelled(mark)
        assert tokenizer is not None
        tokens = tokenizer.encode(text, add_bos=False)
        # SentencePiece puts a space before a text.
        is_extra = tokens and tokenizer.token_bytes(tokens[0]) == b" " and not text.startswith(" ")
        return tuple(tokens[1:] if is_extra else tokens)


def _up_to_tag(mark: Mark) -> Mark:
    """Whitespace after a last tag is left to the model, which may have it in one token with a word."""
    return mark[:-1] if is_space(mark[-1]) and is_tag(mark[-2]) else mark
