"""The base of every error that the user can put right."""


class HalfbyteError(Exception):
    """An error for the user. It names the cause and the way out, and is shown without a traceback."""


class BackendError(HalfbyteError):
    """The kernels that were asked for cannot run here."""
