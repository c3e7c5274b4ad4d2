"""The sessions that were signed out of. A session is a signed cookie, so only this record can end one."""

import hashlib
import json
import logging
import threading
import time
from pathlib import Path

from halfbyte.modules.api.access import SESSION_SECONDS
from halfbyte.modules.library.documents import (
    FIRST_VERSION,
    VERSION_KEY,
    naming_file,
    number_field,
    parse,
    write_atomically,
)
from halfbyte.modules.library.text import decode

logger = logging.getLogger(__name__)

FILE_NAME = "signed_out.json"


class SignOuts:
    """Holds each session until it would have expired anyway. With no folder, a restart forgets them."""

    def __init__(self, user_data: Path | None = None) -> None:
        self._path = user_data and user_data / FILE_NAME
        self._lock = threading.Lock()
        self._expiries = self._read()  # by the digest of the token

    def __contains__(self, token: str) -> bool:
        return _digest(token) in self._expiries

    def add(self, token: str) -> None:
        """It waits for the disk, so call it in a thread."""
        with self._lock:
            now = time.time()
            standing = {digest: expiry for digest, expiry in self._expiries.items() if expiry > now}
            self._expiries = standing | {_digest(token): now + SESSION_SECONDS}
            if self._path:
                document = {VERSION_KEY: FIRST_VERSION, **self._expiries}
                try:
                    write_atomically(self._path, json.dumps(document).encode())
                except OSError as error:
                    logger.error("A sign-out holds only until the server restarts: %s", error)

    def _read(self) -> dict[str, float]:
        if self._path is None or not self._path.is_file():
            return {}
        with naming_file(self._path):
            document = parse(decode(self._path.read_bytes()))
            return {key: number_field(document, key, 0.0) for key in document if key != VERSION_KEY}


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="surrogatepass")).hexdigest()
