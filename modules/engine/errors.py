"""What can go wrong between a caller and the engine."""

from halfbyte.kernels.errors import HalfbyteError


class RequestError(HalfbyteError):
    """The request cannot be served as written. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class PromptTooLong(RequestError):
    """The prompt leaves no room for a reply. `advice` is a sentence on why the context ends there."""

    def __init__(self, prompt_tokens: int, context_size: int, param: str, advice: str = "") -> None:
        super().__init__(
            f"The prompt has {prompt_tokens} tokens, but the context holds {context_size} for the "
            f"prompt and the reply together; shorten the prompt{'. ' if advice else ''}{advice}",
            param,
            "context_length_exceeded",
        )
        self.prompt_tokens = prompt_tokens
        self.context_size = context_size
        self.advice = advice

    def __reduce__(self) -> tuple[type, tuple[int, int, str | None, str]]:
        return type(self), (self.prompt_tokens, self.context_size, self.param, self.advice)


class EngineUnavailable(HalfbyteError):
    """No model can answer: none is loaded, it did not load, or it went away during the request."""


class Overloaded(HalfbyteError):
    """The queue is full. The same request may succeed later."""


class GenerationError(HalfbyteError):
    """The model failed on this request. Other requests go on."""


class LoadFailed(HalfbyteError):
    """The model did not load."""


class LoadInterrupted(LoadFailed):
    """The model was unloaded, or replaced by another, while it was still loading."""
