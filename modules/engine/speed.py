"""Times whole engine steps, sampling included, on random prompts with no prefix reuse."""

import random
import time

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.errors import GenerationError
from halfbyte.modules.engine.events import Finished
from halfbyte.modules.engine.request import Request, Sampling
from halfbyte.modules.model.runner import Runner

GREEDY = Sampling(temperature=0)


class Stopwatch:
    def __init__(self, runner: Runner, sampling: Sampling = GREEDY) -> None:
        self._sampling = sampling
        self._runner = runner
        self._engine = Engine(runner, reuse_prefixes=False)
        self._random = random.Random(0)

    def prefill_rate(self, prompt_tokens: int) -> float:
        """Prompt tokens a second, until the first new token is sampled."""
        self._submit(0, prompt_tokens, 1)
        started = time.perf_counter()
        while self._engine.busy:
            self._step()
        return prompt_tokens / (time.perf_counter() - started)

    def decode_rate(self, new_tokens: int, depth: int, streams: int) -> float:
        """New tokens a second over all streams, each of which starts after `depth` tokens."""
        for stream in range(streams):
            self._submit(stream, depth + 1, self._engine.context_size)
        while self._engine.decoding < streams:
            if self._step():
                raise _crowded(streams)
        started = time.perf_counter()
        for _ in range(new_tokens):
            self._step()
            if self._engine.decoding < streams:
                raise _crowded(streams)
        seconds = time.perf_counter() - started
        for stream in range(streams):
            self._engine.cancel(stream)
        return streams * new_tokens / seconds

    def _submit(self, stream: int, prompt_tokens: int, max_tokens: int) -> None:
        prompt = tuple(self._random.choices(range(self._runner.spec.vocab_size), k=prompt_tokens))
        self._engine.submit(stream, Request(prompt, max_tokens, self._sampling))

    def _step(self) -> bool:
        """Says whether a request has ended."""
        events = [event for _, event in self._engine.step()]
        for event in events:
            if isinstance(event, GenerationError):
                raise event
        return any(isinstance(event, Finished) for event in events)


def _crowded(streams: int) -> HalfbyteError:
    return HalfbyteError(f"{streams} streams cannot run at once here; lower --streams or --depth")
