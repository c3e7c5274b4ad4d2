"""The page's settings from the command line. It imports no web library."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True, kw_only=True)
class UiSettings:
    user_data: Path
    settings_file: Path | None = None  # None takes the one in `user_data`, if it has one
    notebook_first: bool = False
    stream: bool = True
    auto_launch: bool = False
    multi_user: bool = False
