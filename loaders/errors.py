"""What can go wrong with a model's files."""

from halfbyte.kernels.errors import HalfbyteError


class LoadError(HalfbyteError):
    """A model cannot be found, read or held in memory."""


class UnsupportedError(LoadError):
    """A config has a setting that the blocks cannot express, or leaves out one that has no default here."""


class PointerFileError(LoadError):
    """A file is a Git LFS pointer: its contents were never downloaded."""


class ChatTemplateError(HalfbyteError):
    """A chat template is missing or broken, or it rejects the messages."""
