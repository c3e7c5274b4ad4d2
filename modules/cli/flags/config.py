"""--config: the server's flags as the keys of a YAML or JSON file.

The server's own parser reads each value, so a file takes exactly what the command line takes. No error
quotes more of the file than that parser would, since any part of it may be a secret.
"""

import argparse
import difflib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import yaml

from halfbyte.modules.cli.flags.parser import Parser, UsageError
from halfbyte.modules.cli.flags.settings import add_server_arguments
from halfbyte.modules.library.documents import VERSION_KEY, boolean_field, strip_paste_artifacts
from halfbyte.modules.library.text import decode

VERSION = "1"
MAX_BYTES = 2**20
FORM = "write each setting as `key: value`, with quotes around a value that starts with a sign such as *"
MODEL_NAMES = ("model", "draft_model", "tokenizer", "lora")  # paths only if they start with ./ or ../
# A typed flag also replaces these keys, which say the same thing in other words.
RIVALS = {
    "host": ("listen", "listen_host"),
    "listen": ("host",),
    "listen_host": ("host",),
    "port": ("listen_port",),
    "listen_port": ("port",),
    "chat": ("notebook",),
    "notebook": ("chat",),
}


def apply_config(args: argparse.Namespace, parser: Parser, typed: Collection[str]) -> None:
    """Sets the flags of this command that were not `typed`. The whole file is checked all the same."""
    settled = {*typed, *(rival for dest in typed for rival in RIVALS.get(dest, ()))}
    flags = {action.dest for action in parser.flags().values()}
    for dest, value in read_config(args.config.expanduser()).items():
        if dest in flags - settled:
            setattr(args, dest, value)


def read_config(path: Path) -> dict[str, object]:
    """The values by their flags' dest."""
    server = Parser()
    add_server_arguments(server)
    server.add_argument("--verbose", action="store_true")
    flags = {_spelling(flag): action for flag, action in server.flags().items() if flag.startswith("--")}
    del flags["help"], flags["config"]
    words: list[str] = []
    lines: dict[str, int] = {}  # by dest
    values: dict[str, object] = {}
    for line, key, node in _entries(path):
        try:
            if (action := flags.get(key)) is None:
                raise ValueError(_unknown(key, flags))
            if action.dest in lines:
                raise ValueError(f"{key} is set on line {lines[action.dest]} too; keep one of them")
            lines[action.dest] = line
            words += _words(key, action, _texts(key, node), path.absolute().parent)
            values = server.typed(words)
        except (ValueError, UsageError) as error:
            fault = re.sub(r"^argument \S+:", f"{key}:", str(error)).removesuffix(server.pointer)
            raise UsageError(f"{path}, line {line}: {fault}") from None
    return values


def _entries(path: Path) -> Iterator[tuple[int, str, yaml.Node]]:
    """Each setting's line, key and value. Nodes keep lines and repeated keys, which a dict would lose."""
    root = _compose(path)
    if root is None:
        return
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path}, line {root.start_mark.line + 1}: {FORM}")
    entries = [(key.start_mark.line + 1, _spelling(str(key.value)), node) for key, node in root.value]
    for line, key, node in sorted(entries, key=lambda entry: entry[1] != VERSION_KEY):
        if not re.fullmatch(r"[\w-]{1,40}", key):
            raise UsageError(f"{path}, line {line}: {FORM}")
        if key != VERSION_KEY:
            yield line, key, node
        elif node.value not in (VERSION, f"{VERSION}.0"):
            raise UsageError(
                f"{path}, line {line}: this halfbyte reads format {VERSION} alone; "
                f"upgrade it, or write `{VERSION_KEY}: {VERSION}`"
            )


def _compose(path: Path) -> yaml.Node | None:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is over {MAX_BYTES} bytes, so it is no config file")
    try:
        text = re.sub("[\t\xa0]", " ", strip_paste_artifacts(decode(data)))
        return yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        # A key with no colon is noticed only on a later line.
        mark = error.context_mark if "simple key" in (error.context or "") else error.problem_mark
        raise UsageError(f"{path}, line {mark.line + 1 if mark else 1}: {FORM}") from None
    except (yaml.YAMLError, RecursionError):
        raise UsageError(f"{path} is not valid YAML or JSON; {FORM}") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def _spelling(key: str) -> str:
    return key.strip().lower().replace("_", "-").removeprefix("--")


def _unknown(key: str, known: Collection[str]) -> str:
    if key == "version":
        return f"there is no setting version; the format's is written `{VERSION_KEY}: {VERSION}`"
    close = difflib.get_close_matches(key, known, 1)
    advice = f"did you mean {close[0]}?" if close else "the keys are the flags of halfbyte --help"
    return f"there is no setting {key}; {advice}"


def _texts(key: str, node: yaml.Node) -> list[str]:
    """A value, or a list's. One that is missing is an error: it may be a key that a script failed to fill."""
    texts = []
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        if not isinstance(item, yaml.ScalarNode) or item.tag != yaml.BaseLoader.DEFAULT_SCALAR_TAG:
            raise ValueError(f"{key} is not a plain value; {FORM}")
        text = item.value.strip()
        if not text or (not item.style and text.lower() in ("null", "~")):
            raise ValueError(f"{key} has no value; give one, or drop the line")
        if re.search(r"\$\{\w|^\$[A-Z_]+(/|$)", text):
            raise ValueError(f"{key} names a variable, which this file does not expand; write the value")
        if text[0] in "\u201c\u2018\u201e":
            raise ValueError(f'{key} is in typographic quotes; use plain ones, as in "value"')
        texts.append(text)
    return texts


def _words(key: str, action: argparse.Action, texts: list[str], folder: Path) -> list[str]:
    """The setting as a command line would have it. Paths start from the file's `folder`."""
    flag = action.option_strings[-1]
    if action.nargs == "+":
        return [flag, *" ".join(texts).split()] if texts else []
    if len(texts) != 1 and not isinstance(action, argparse._AppendAction):
        raise ValueError(f"{key} takes one value, and not a list")
    if action.nargs == 0:
        return [flag] * boolean_field({key: texts[0]}, key, False)
    if action.type is Path or (action.dest in MODEL_NAMES and texts[0].startswith(("./", "../"))):
        texts = [str(folder / os.path.expanduser(text)) for text in texts]
    return [f"{flag}={text}" for text in texts]
