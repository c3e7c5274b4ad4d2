"""What every backend provides."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from halfbyte.kernels.batch import Batch
from halfbyte.kernels.ops import Buffer, Op
from halfbyte.kernels.step_profile import StepProfile
from halfbyte.kernels.transfer import Kept, Transfer


@dataclass(frozen=True, slots=True)
class PageMemory:
    """A memory that `Limits.pages` take room in as they come into use, and that others may fill meanwhile."""

    page_bytes: int
    free_bytes: Callable[[], int]  # any thread may call it
    on_gpu: bool = False  # a page takes its room there once a step names it, and not once it is written
    growth_pages: int = 1  # take their room together
    copied_bytes: int = 0  # of a page, which are held twice while the pages grow


@dataclass(frozen=True, slots=True)
class Limits:
    max_rows: int  # tokens in one step
    max_positions: int  # tokens in one sequence
    pages: int  # KV pages, shared by all sequences
    max_outputs: int | None = None  # rows that get logits in one step, if that is fewer than `max_rows`
    window_pages: int | None = None  # for attention with a window, if that is not `pages`
    slots: int = 1  # recurrent states
    promised_pages: int = 0  # of `pages`, which are never denied memory; a GPU holds them from the start
    kv_bits: int = 16  # of a cached key or value; see `Attention`
    memories: tuple[PageMemory, ...] = field(default=(), compare=False)  # those that this process can watch

    def grows(self, window: int | None) -> bool:
        """Whether an attention op with this window has `pages`, and not `window_pages`."""
        return window is None or self.window_pages is None

    def kind_of(self, window: int | None) -> Kept:
        """The kind of page that an attention op with this window has."""
        return Kept.PAGE if self.grows(window) else Kept.WINDOW_PAGE

    def pages_of(self, window: int | None) -> int:
        """The pages that an attention op with this window has."""
        return self.pages if window is None or self.window_pages is None else self.window_pages


class Program(Protocol):
    """Ops with their weights repacked, their buffers and their KV pages. One thread uses it at a time."""

    @property
    def weight_bytes(self) -> int:
        """The linears' weights as held, with only as many experts as a row chooses: what it reads."""

    def buffer(self, buffer: Buffer) -> Tensor:
        """A view, [rows, width], to fill before a run or to read until the next one."""

    def run(self, batch: Batch) -> None:
        """Runs the ops of the batch's pass, in order."""

    def transfer(self) -> Transfer:
        """A way to copy its pages and slots out and in."""


class Backend(Protocol):
    @property
    def name(self) -> str:
        """As `--kernels` spells it."""

    @property
    def description(self) -> str:
        """For the log, such as "cpu (avx2, 8 threads)"."""

    @property
    def profile(self) -> StepProfile: ...

    def free_bytes(self) -> int:
        """The memory that is left for weights and KV pages."""

    def compile(self, ops: Iterable[Op], limits: Limits) -> Program:
        """Takes one op at a time and lets go of its weights, so a lazy `ops` never holds a whole model."""


def is_narrow(backend: Backend) -> bool:
    """Whether its memory is planned with codes of under 4 bits. The reference is planned as CUDA is."""
    return backend.name == "cpu"
