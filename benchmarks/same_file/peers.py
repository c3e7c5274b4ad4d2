"""The peers' builds, the settings that are worth trying, and how one of them is timed."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from benchmarks.peer import compile_against
from benchmarks.programs import Work, output_of
from benchmarks.same_file.rows import Row

LLAMA_CPP, IK = "llama.cpp", "ik_llama.cpp"
# In a prompt this short on a file this small, touching a new process's buffers would show in the time.
REHEARSED_TOKENS, REHEARSED_BYTES = 512, 1 << 30


@dataclass(frozen=True, slots=True)
class Setting:
    peer: str
    flags: str  # as its llama-bench spells them

    def __str__(self) -> str:
        return f"{self.peer} {self.flags}"


def first_settings(peer: str, row: Row) -> list[Setting]:
    """Flash attention and repacking, each on and off. 8-bit values need flash attention."""
    on, off, repack = ("1", "0", "-rtr") if peer == IK else ("on", "off", "--repack")
    kv_type = " -ctk q8_0 -ctv q8_0" * (row.work.kv_bits == 8)
    flashes = [on] if kv_type else [on, off]
    return [Setting(peer, f"-fa {flash} {repack} {choice}{kv_type}") for flash in flashes for choice in "10"]


def variants(setting: Setting, row: Row) -> list[Setting]:
    """What else may speed up a setting that leads. ik_llama.cpp fuses experts and gates by default."""
    work, more = row.work, []
    if work.prompt_tokens:
        more += [f"-ub {rows}" for rows in (256, 1024, 2048) if rows <= work.prompt_tokens]
    if setting.peer == IK:
        more += ["-mqkv 1", *["-muge 1", "-mqkv 1 -muge 1"] * row.experts]
    elif work.streams > 1:
        more.append("-kvu 1")
    changed = [f"{setting.flags} {flags}" for flags in more]
    if setting.peer == IK and work.kv_bits == 8:
        changed.append(setting.flags.replace("-ctk q8_0", "-ctk q8_KV"))
    return [replace(setting, flags=flags) for flags in changed]


@dataclass
class Build:
    """One build of a peer."""

    peer: str
    binaries: Path  # the folder of its llama-bench
    driver_path: Path

    def rate(self, flags: str, gguf: Path, work: Work, threads: int) -> float:
        """Tokens a second, by llama-bench where the work starts from one empty sequence."""
        sizes = "-p", work.prompt_tokens, "-n", work.new_tokens
        arguments = "-m", gguf, "-t", threads, *sizes, *flags.split()
        if work.depth or work.streams > 1:
            text = output_of(self._driver, *arguments, "-d", work.depth, "-npl", work.streams)
            return float(text.split()[-1])
        # llama.cpp's llama-bench warms up on the whole prompt, and ik_llama.cpp's on one token.
        is_short = 0 < work.prompt_tokens <= REHEARSED_TOKENS and gguf.stat().st_size < REHEARSED_BYTES
        repeats = 2 if self.peer == IK and is_short else 1
        text = output_of(self.binaries / "llama-bench", *arguments, "-r", repeats, "-o", "json")
        # ik_llama.cpp writes notes of its own between the results.
        lines = (line for line in text.splitlines() if line.lstrip().startswith(tuple('[]{}"')))
        return json.loads("".join(lines))[-1]["samples_ts"][-1]

    @cached_property
    def _driver(self) -> Path:
        flags = ["-DIK_LLAMA_CPP"] * (self.peer == IK)
        compile_against(self.binaries, Path(__file__).with_name("driver.cpp"), self.driver_path, *flags)
        return self.driver_path
