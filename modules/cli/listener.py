"""Opens the server's listening sockets, before any time is spent on loading."""

import errno
import ipaddress
import socket

from halfbyte.kernels.errors import HalfbyteError

HOST_FLAG, PORT_FLAG = "--host (or --listen-host)", "--port (or --listen-port)"


class ListenError(HalfbyteError):
    """The server cannot have the address that was asked for."""


def open_listener(host: str, port: int, port_flag: str = PORT_FLAG) -> socket.socket:
    try:
        # IPv4 first, for a name that has both kinds of address.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (socket.gaierror, UnicodeError):
        raise ListenError(f"{host} is not an address or a known name; change {HOST_FLAG}") from None
    # asyncio turns off Nagle's algorithm, which would delay tokens, only if the protocol is spelled out.
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise ListenError(
                f"port {port} is in use; stop what holds it, or pick another with {port_flag}"
            ) from error
        flag = port_flag if error.errno == errno.EACCES else HOST_FLAG
        raise ListenError(f"cannot listen on {host}, port {port}: {error.strerror}; change {flag}") from error
    return listener


def local_url(listener: socket.socket) -> str:
    """An address that a browser on this machine can open."""
    host, port = listener.getsockname()[:2]
    anywhere = ipaddress.ip_address(host).is_unspecified
    if listener.family == socket.AF_INET6:
        return f"http://[{'::1' if anywhere else host}]:{port}"
    return f"http://{'127.0.0.1' if anywhere else host}:{port}"
