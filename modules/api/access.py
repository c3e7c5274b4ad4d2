"""The server's access rules, and the checking of credentials. It imports no web library."""

import base64
import binascii
import hashlib
import hmac
import ipaddress
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from secrets import token_hex
from urllib.parse import urlsplit

# What a credential proves. An account's subject is ACCOUNT followed by the user's name.
KEY, ADMIN, ACCOUNT = "key", "admin", "user:"
SESSION_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True, slots=True, kw_only=True)
class Access:
    """The keys, accounts, host names and origins that the server accepts."""

    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)  # None makes an admin of whoever gets in
    accounts: Mapping[str, str] = field(default_factory=dict, repr=False)  # passwords by name
    any_address: bool = False  # a Host may be any IP address, and not only a loopback one
    machine_names: frozenset[str] = frozenset()  # or one of these
    hosts: frozenset[str] = frozenset()  # the names of proxies to this server; "*" is all
    origins: frozenset[str] = frozenset()  # other sites whose pages may call it; "*" is all
    subpath: str = ""  # where a proxy serves it, such as "/llm"

    @property
    def is_open(self) -> bool:
        return self.api_key is None and not self.accounts

    def allows_host(self, header: str) -> bool:
        """A page on a name that an attacker controls can point that name here. With an address it cannot."""
        name = _host_name(header)
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            address = None
        if address is not None and (self.any_address or address.is_loopback):
            return True
        return name in ("localhost", *self.machine_names) or not self.hosts.isdisjoint((name, "*"))

    def is_own_origin(self, origin: str, host_header: str) -> bool:
        """A proxy may pass on another Host than the browser's, so its name counts too, with no port."""
        site = origin.lower().partition("://")[2]
        return bool(site) and (site == host_header.lower() or site in self.hosts - {"*"})

    def shares_with(self, origin: str) -> bool:
        return not self.origins.isdisjoint((origin.lower(), "*"))


class Credentials:
    """Checks keys, passwords and sessions, in time that does not depend on how nearly they match."""

    def __init__(self, access: Access) -> None:
        secrets = {KEY: access.api_key, ADMIN: access.admin_key}
        secrets |= {ACCOUNT + name: password for name, password in access.accounts.items()}
        self._secrets = {subject: secret for subject, secret in secrets.items() if secret is not None}
        self._signing_keys: dict[str, bytes] = {}

    def of_key(self, key: str) -> set[str]:
        return {subject for subject in (KEY, ADMIN) if self._matches(subject, key)}

    def of_password(self, name: str, password: str) -> set[str]:
        return {ACCOUNT + name} if self._matches(ACCOUNT + name, password) else set()

    def of_key_header(self, value: str) -> set[str]:
        return self.of_key(value.encode("latin-1").decode(errors="replace"))

    def of_basic(self, header: str) -> set[str]:
        scheme, _, value = header.partition(" ")
        try:
            name, _, password = base64.b64decode(value).decode().partition(":")
        except (binascii.Error, ValueError):
            return set()
        return self.of_password(name, password) if scheme.lower() == "basic" else set()

    def session(self, subject: str) -> str:
        """A signed session token.

        It needs no storage, so it outlives a restart. Changing the key or password ends it. No two are
        alike, so that signing out of one leaves the others.
        """
        claim = f"{subject.encode().hex()}.{int(time.time()) + SESSION_SECONDS}.{token_hex(8)}"
        return f"{claim}.{self._signature(subject, claim)}"

    def of_session(self, token: str) -> set[str]:
        claim, _, signature = token.rpartition(".")
        try:
            name, expiry, *_random = claim.split(".")  # older tokens have no random part
            subject, alive = bytes.fromhex(name).decode(), int(expiry) > time.time()
        except ValueError:
            return set()
        known = alive and subject in self._secrets
        return {subject} if known and _same(signature, self._signature(subject, claim)) else set()

    def _matches(self, subject: str, given: str) -> bool:
        return _same(given, self._secrets.get(subject, "")) and subject in self._secrets

    def _signature(self, subject: str, claim: str) -> str:
        if subject not in self._signing_keys:  # slow to derive, so that a session gives no password away
            secret, salt = _bytes(self._secrets[subject]), f"halfbyte session 1 {subject}".encode()
            self._signing_keys[subject] = hashlib.pbkdf2_hmac("sha256", secret, salt, 200_000)
        return hmac.new(self._signing_keys[subject], _bytes(claim), "sha256").hexdigest()


def _same(given: str, expected: str) -> bool:
    """Compares two secrets in constant time, by digest, which hides their lengths too."""
    return hmac.compare_digest(*(hashlib.sha256(_bytes(text)).digest() for text in (given, expected)))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _host_name(header: str) -> str:
    try:
        return (urlsplit(f"//{header}").hostname or "").removesuffix(".")
    except ValueError:
        return ""
