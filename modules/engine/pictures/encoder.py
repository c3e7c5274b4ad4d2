"""Encodes the running sequences' pictures in a thread of its own, while the steps go on."""

import logging
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from threading import Event

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.engine.errors import GenerationError
from halfbyte.modules.engine.pictures.placed import Placed, Values
from halfbyte.modules.engine.pictures.recent import Recent

logger = logging.getLogger(__name__)

KEPT_BYTES = 256 * 2**20  # of encodings that no sequence needs now
WAIT_SECONDS = 0.025  # the longest that an engine with nothing else to do is deaf to commands


class PictureEncoder:
    """Only the stepping thread uses it. Sequences that show the same picture share one encoding."""

    def __init__(self, encode: Callable[[Placed, Event], Values]) -> None:
        self._encode = encode
        self._thread = ThreadPoolExecutor(1, "pictures")
        self._jobs: dict[bytes, Future[Values]] = {}  # of the pictures that are needed, done or not
        self._cancellations: dict[bytes, Event] = {}  # of those that went to the thread
        self._kept: Recent[Values] = Recent(KEPT_BYTES)

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def request(self, picture: Placed) -> bool:
        """Whether its values are there. If not, they are on their way."""
        if picture.key not in self._jobs:
            if (values := self._kept.pop(picture.key)) is None:
                cancelled = self._cancellations[picture.key] = Event()
                self._jobs[picture.key] = self._thread.submit(self._encode, picture, cancelled)
            else:
                self._jobs[picture.key] = Future()
                self._jobs[picture.key].set_result(values)
        job = self._jobs[picture.key]
        return job.done() and not job.exception()

    def values(self, picture: Placed) -> Values:
        return self._jobs[picture.key].result()

    def failure(self, picture: Placed) -> HalfbyteError | None:
        job = self._jobs.get(picture.key)
        if not (job and job.done() and (error := job.exception())):
            return None
        logger.debug("The tower failed", exc_info=error)
        is_foreseen = isinstance(error, HalfbyteError)
        return GenerationError(f"A picture could not be encoded: {error if is_foreseen else repr(error)}")

    def keep_only(self, needed: Collection[bytes]) -> None:
        """Cancels the work for other pictures, or keeps its result for a while."""
        for key in [key for key in self._jobs if key not in needed]:
            job = self._jobs.pop(key)
            if cancelled := self._cancellations.pop(key, None):
                cancelled.set()
            if not job.cancel():
                job.add_done_callback(partial(self._keep, key))

    def wait(self) -> None:
        """Until a picture is encoded, or a moment has passed."""
        wait([job for job in self._jobs.values() if not job.done()], WAIT_SECONDS, FIRST_COMPLETED)

    def _keep(self, key: bytes, job: Future[Values]) -> None:
        if not job.exception():
            self._kept.put(key, job.result(), job.result().nbytes)
