"""A request's tokens, and what the cache holds of them."""

from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING

from halfbyte.kernels.batch import PAGE_TOKENS
from halfbyte.modules.engine.cache.pages import page_key
from halfbyte.modules.engine.pictures.placed import Placed, PromptPictures

if TYPE_CHECKING:
    from halfbyte.kernels.adapter import Adapter


class Sequence:
    def __init__(
        self, request_id: int, prompt: Iterable[int], score_prompt: bool = False, breaks: Iterable[int] = ()
    ) -> None:
        """`breaks` are positions where a later prompt is likely to part from this one."""
        self.request_id = request_id
        self.tokens = array("i", prompt)
        self.prompt_tokens = len(self.tokens)
        self.breaks = tuple(breaks)
        self.cached_tokens = 0  # the first tokens, which are in `pages`
        self.reused_tokens = 0  # how many were there already when it was last admitted
        # The first position whose logits are still owed. Everything before it may come from the cache.
        self.next_output = 0 if score_prompt else self.prompt_tokens - 1
        self.pages: list[int] = []
        self.adapter: Adapter | None = None  # set before any page's key is asked for
        self.pictures: PromptPictures | None = None  # likewise
        self._keys: list[bytes] = []

    @property
    def pending_tokens(self) -> int:
        return len(self.tokens) - self.cached_tokens

    @property
    def pictures_ahead(self) -> Iterable[Placed]:
        return self.pictures.within(self.cached_tokens) if self.pictures else ()

    def page_key(self, index: int) -> bytes:
        while len(self._keys) <= index:
            start = len(self._keys) * PAGE_TOKENS
            previous = self._keys[-1] if self._keys else self.adapter.key if self.adapter else b""
            shown = self.pictures.within(start, start + PAGE_TOKENS) if self.pictures else ()
            content = self.tokens[start : start + PAGE_TOKENS].tobytes() + b"".join(
                each.key for each in shown
            )
            self._keys.append(page_key(previous, content))
        return self._keys[index]
