"""The errors of a user's actions on chats, documents and models."""

from halfbyte.kernels.errors import HalfbyteError


class ActionError(HalfbyteError):
    """A user's action was refused or failed, and nothing has changed."""


class NotFound(ActionError):
    """No such chat, message, character or preset; another user's counts as absent."""


class BadFile(ActionError):
    """A file is not what it should be. The message starts with its name."""
