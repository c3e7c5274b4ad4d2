"""What can go wrong with a user's chats and files."""

from halfbyte.kernels.errors import HalfbyteError


class ActionError(HalfbyteError):
    """The action was refused, and nothing has changed."""


class NotFound(ActionError):
    """No such chat, message, character or preset; another user's counts as absent."""


class BadFile(ActionError):
    """A file is not what it should be. The message starts with its name."""
