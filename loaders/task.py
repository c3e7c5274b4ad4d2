"""What a model is for."""

from typing import Literal

Task = Literal["generate", "embed", "rerank"]
