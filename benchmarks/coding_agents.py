"""Runs real coding agents against the server, with a scripted model, through calls and their results.

They must be on PATH. Each gets an empty home folder, and no network but loopback:

    unshare -rn sh -c 'ip link set lo up && python -m benchmarks.coding_agents'
"""

import argparse
import json
import os
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.programs import HALFBYTE
from benchmarks.scripted_agent import ANSWER, PASSWORD, write_scripted_agent

URL, KEY, MODEL, CONTEXT = "http://127.0.0.1:7860", "secret", "scripted", 131072
TASK, COMMAND = "Read the note.", "sh note.sh"
SIDE_REQUEST_TOKENS = 1500  # a shorter prompt is no turn, but asks for something such as a title
PATIENCE_SECONDS = 900


@dataclass(frozen=True, slots=True)
class Agent:
    command: str
    tool: str
    arguments: dict[str, str]
    environment: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # in its home folder


def agents(url: str) -> dict[str, Agent]:
    """Set up as docs/clients.md says, and allowed to run COMMAND."""
    codex = f"""
model = "{MODEL}"
model_provider = "halfbyte"
model_context_window = {CONTEXT}

[model_providers.halfbyte]
name = "halfbyte"
base_url = "{url}/v1"
env_key = "HALFBYTE_API_KEY"
"""
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": KEY},
        "models": {MODEL: {"limit": {"context": CONTEXT, "output": 8192}}},
    }
    opencode = {"model": f"halfbyte/{MODEL}", "provider": {"halfbyte": provider}}
    opencode["permission"] = {"doom_loop": "allow"}  # the script repeats one call
    model = {"name": MODEL, "provider": "openai", "model": MODEL, "apiBase": f"{url}/v1", "apiKey": KEY}
    model |= {"capabilities": ["tool_use"], "defaultCompletionOptions": {"contextLength": CONTEXT}}
    return {
        "claude": Agent(
            f"claude --allowedTools 'Bash({COMMAND})' -p",
            "Bash",
            {"command": COMMAND},
            {
                "ANTHROPIC_BASE_URL": url,
                "ANTHROPIC_AUTH_TOKEN": KEY,
                "ANTHROPIC_MODEL": MODEL,
                "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
            },
        ),
        "codex": Agent(
            "codex exec --skip-git-repo-check --sandbox workspace-write",
            "exec_command",
            {"cmd": COMMAND},
            {"HALFBYTE_API_KEY": KEY},
            {".codex/config.toml": codex},
        ),
        "opencode": Agent(
            "opencode run",
            "bash",
            {"command": COMMAND},
            files={".config/opencode/opencode.json": json.dumps(opencode)},
        ),
        "continue": Agent(
            "cn --config ../home/.continue/config.yaml --allow Bash -p",
            "Bash",
            {"command": COMMAND},
            files={".continue/config.yaml": json.dumps({"name": "local", "version": "1", "models": [model]})},
        ),
    }


def start_agent(agent: Agent, scratch: Path, turns: int) -> subprocess.Popen[bytes]:
    """Its command shows the password to the last call, so that the model answers in the last turn."""
    note = f'echo >> calls; [ "$(wc -l < calls)" -lt {turns - 1} ] && echo "Not yet" || echo {PASSWORD}'
    files = {"work/note.sh": note} | {f"home/{name}": text for name, text in agent.files.items()}
    for folder in ("home", "tmp"):
        (scratch / folder).mkdir()
    for name, text in files.items():
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).write_text(text)
    places = {"PATH": os.environ["PATH"], "HOME": str(scratch / "home"), "TMPDIR": str(scratch / "tmp")}
    with (scratch / "agent.log").open("wb") as log:
        return subprocess.Popen(
            [*shlex.split(agent.command), TASK],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=scratch / "work",
            env=places | agent.environment,
            start_new_session=True,
        )


def prompts_while(process: subprocess.Popen[bytes], http: httpx.Client) -> list[tuple[int, int]]:
    """Each turn's prompt tokens, and how many of them were reused, from the steps of the server's metrics."""
    prompts, before, deadline, running = [], (0, 0), time.monotonic() + PATIENCE_SECONDS, True
    while running:
        running = process.poll() is None and time.monotonic() < deadline
        families = text_string_to_metric_families(http.get("/metrics").text)
        counts = {family.name: int(family.samples[0].value) for family in families if family.samples}
        now = counts["halfbyte_prompt_tokens"], counts["halfbyte_prefix_hit_tokens"]
        if now[0] - before[0] > SIDE_REQUEST_TOKENS:
            prompts.append((now[0] - before[0], now[1] - before[1]))
        before = now
        time.sleep(0.02)
    return prompts


def run(agent: Agent, scratch: Path, turns: int) -> str:
    """The end of a row of the table."""
    model = write_scripted_agent(scratch / "models" / MODEL, agent.tool, agent.arguments, CONTEXT)
    flags = ["--model", model, "--api-key", KEY, "--user-data-dir", scratch / "user_data", "--nowebui"]
    with (
        (scratch / "server.log").open("wb") as log,
        subprocess.Popen([*HALFBYTE, *flags], stdout=subprocess.PIPE, stderr=log, text=True) as server,
        httpx.Client(base_url=URL, headers={"x-api-key": KEY}, timeout=60, trust_env=False) as http,
    ):
        try:
            if not any(line.startswith("API:") for line in server.stdout or ()):
                raise SystemExit(f"the server did not start:\n{(scratch / 'server.log').read_text()}")
            with start_agent(agent, scratch, turns) as process:
                try:
                    prompts = prompts_while(process, http)
                finally:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)  # with what it has started
        finally:
            server.terminate()
    if process.returncode or ANSWER not in (scratch / "agent.log").read_text():
        logs = ((scratch / name).read_text()[-3000:] for name in ("agent.log", "server.log"))
        raise SystemExit("\n".join([f"{agent.command} did not reach the answer:", *logs]))
    least = min(reused / tokens for tokens, reused in prompts[1:])
    return f"{len(prompts)} | {prompts[0][0]:,} | {least:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    known = agents(URL)
    parser.add_argument("--agents", nargs="+", choices=known, default=list(known))
    parser.add_argument("--turns", type=int, default=20, choices=range(2, 101), metavar="2..100")
    args = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("the agents would reach the network; see --help")
    print("| Agent | Turns | First prompt, tokens | Least reuse in a later turn |\n|---|---|---|---|")
    for name in args.agents:
        with tempfile.TemporaryDirectory(prefix="halfbyte-") as scratch:
            print(f"| {name} | {run(known[name], Path(scratch), args.turns)}", flush=True)


if __name__ == "__main__":
    main()
