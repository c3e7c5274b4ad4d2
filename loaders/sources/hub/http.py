"""Requests to the Hugging Face Hub, through its client's session, that ride out a busy server.

The client has a backoff of its own, but only some of its calls use it, and it waits as long as it is told to.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

from huggingface_hub import constants, get_session, hf_raise_for_status
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, httpx, parse_ratelimit_headers

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
MOST_TRIES = 7
MOST_WAIT_SECONDS = 600  # for one request, over all its tries; the Hub counts its rate limits over 300


@contextmanager
def stream(url: str, headers: dict[str, str] | None = None) -> Iterator[httpx.Response]:
    """A GET with the user's token, whose body is not yet read. An error status raises."""
    headers, timeout = build_hf_headers(headers=headers), constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
        hf_raise_for_status(response)
        yield response


def get(url: str) -> httpx.Response:
    """A whole response, however busy the server was at first, and though its connection broke."""

    def request() -> httpx.Response:
        with stream(url) as response:
            response.read()
        return response

    return with_retries(request, reconnect=True)


def with_retries(request: Callable[[], Result], *, reconnect: bool = False) -> Result:
    """Repeats `request` while the server is busy, and with `reconnect` while it cannot be reached too."""
    tries, waited = 0, 0.0
    while True:
        tries, wait = tries + 1, 2.0**tries
        try:
            return request()
        except HfHubHTTPError as error:
            if error.response.status_code not in BUSY_STATUSES or tries == MOST_TRIES:
                raise
            reason = f"the server answers {error.response.status_code} {error.response.reason_phrase}"
            wait = max(wait, _asked_wait(error.response.headers))
        except httpx.TransportError as error:
            if not reconnect or tries == MOST_TRIES:
                raise
            reason = str(error) or type(error).__name__
        if (waited := waited + wait) > MOST_WAIT_SECONDS:
            raise TimeoutError(f"{reason}; the next try would be in {wait:.0f} s")
        logger.warning("Trying again in %.0f s: %s", wait, reason)
        time.sleep(wait)


def _asked_wait(headers: httpx.Headers) -> float:
    """The seconds that Retry-After names, or else until the Hub's spent rate limit starts afresh."""
    retry_after = headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return float(retry_after)
    if date := parsedate_tz(retry_after):
        return mktime_tz(date) - time.time()
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 0
