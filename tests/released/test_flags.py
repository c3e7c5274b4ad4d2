"""Every documented flag is accepted, in each spelling and with each choice."""

import pytest

# In these lists, `a|b` stands for a command line with each of them.
SOURCE = [
    "--model-dir folder",
    "--gptq-bits|--wbits 0|2|3|4|8",
    "--gptq-model-type|--model_type llama|LLaMA|opt|gptj",
    "--groupsize -1|32|64|128",
]
LOADING = [
    *SOURCE,
    "--tokenizer other",
    "--exact-head",
    "--ctx-size|--n_ctx|--max_seq_len 2048",
    "--kernels auto|cuda|cpu|reference",
    "--cpu",
    "--threads 2",
    "--gpu-layers|--n-gpu-layers|--pre_layer|--gptq-pre-layer -1|0|40",
    "--gpu-layers|--n-gpu-layers|--pre_layer|--gptq-pre-layer 30 60",
    "--gpu-memory 10|3500MiB",
    "--gpu-memory 10 5",
    "--cpu-memory 16|3500MiB",
    "--auto-devices",
    "--tensor-parallel 1|2",
    "--verbose",
]
SERVE = [
    *LOADING,
    "--model name|path/to/name|Org/Name",
    "--listen",
    "--listen-host 127.0.0.1",
    "--listen-port 0|7860",
    "--nowebui",
    "--api",
    "--api-port|--api-blocking-port|--api-streaming-port 5001",
    "--idle-timeout 30|0.5",
    "--speculate 0|7",
    "--draft-model other",
    "--api-key|--admin-key key",
    "--gradio-auth user:password|user:password,other:secret",
    "--gradio-auth-path accounts.txt",
    "--allow-host proxy.example|*",
    "--allow-host one.example --allow-host two.example",
    "--allow-origin https://client.example|*",
    "--allow-origin https://one.example --allow-origin https://two.example",
    "--chat|--cai-chat|--notebook",
    "--no-stream",
    "--auto-launch",
    "--user-data-dir folder",
    "--settings settings.yaml|settings.json",
    "--multi-user",
]
SHAPES = "llama-1b|llama-7b|llama-13b|opt-1.3b|opt-6.7b|gptneox-1.4b|gptj-1b|gptj-6b|llama-tiny|opt-tiny"
# The start of a command line, and what may follow it.
FLAGS = {
    "": SERVE,
    "download": ["Org/Name|Org/Name:branch|https://huggingface.co/Org/Name"],
    "download Org/Name": [
        "--branch gptq-4bit-32g",
        "--model-dir folder",
        "--gptq-bits|--wbits 0|2|3|4|8",
        "--groupsize -1|32|128",
        "--force",
    ],
    "inspect name": [*SOURCE, "second third", "--json"],
    "quantize name --out folder": [
        "--force",
        "--gptq-bits|--wbits 2|3|4|8",
        "--groupsize -1|16|32|64|128|256|512|1024",
        "--no-sym",
        "--no-act-order",
        "--static-groups",
        "--format gptq|marlin",
        "--calibration text.txt|records.jsonl|wikitext2|c4",
        "--windows 64",
        "--window 512",
        "--cpu",
        "--threads 2",
        "--model-dir folder",
        "--gptq-model-type|--model_type llama",
    ],
    "convert": ["--model-id|-i name"],
    "convert name": [
        *SOURCE,
        "--to marlin|gptq|float|fastertransformer",
        "--out|--save-path|-o folder",
        "--force",
        "--do-generation",
        "--dtype|-weight_data_type fp16|fp32",
        "--tensor-parallel|-i_g 2",
        "--processes|-p 4",
        "--model-name|-m_n gptneox",
        "--tokenizer other",
    ],
    "doctor": ["--json"],
    "bench": [f"--shape {SHAPES}", "--shape llama-tiny --act-order"],
    "bench name": [
        *LOADING,
        "--prompt-tokens 0|512",
        "--new-tokens 0|128",
        "--depth 1900",
        "--streams 16",
        "--repeats 3",
        "--json",
    ],
    "perplexity name --text file": [*LOADING, "--window 512", "--windows 24", "--against other", "--json"],
}
# It ends every line, so that the line is parsed and never run.
UNKNOWN = "--no-such-flag"


def spellings(line):
    lines = [[]]
    for word in line.split():
        lines = [[*start, choice] for start in lines for choice in word.split("|")]
    return lines


def is_accepted(halfbyte, *words):
    """A fault in `words` is reported in place of the unknown flag, or before it."""
    result = halfbyte(*words, UNKNOWN)
    assert result.status == 2
    return f"unrecognized arguments: {UNKNOWN}" in result.err


@pytest.mark.parametrize("line", [f"{start} {flag}".strip() for start in FLAGS for flag in FLAGS[start]])
def test_flag_is_accepted(halfbyte, line):
    assert [words for words in spellings(line) if not is_accepted(halfbyte, *words)] == []


@pytest.mark.parametrize(
    "line",
    [
        "--noweb",  # an abbreviation
        "--gptq-bits 5",
        "--kernels other",
        "--threads",
        "--cpu 1",
        "convert name --to other",
        "quantize name",
        "no-such-command",
    ],
)
def test_wrong_line_is_refused(halfbyte, line):
    assert not is_accepted(halfbyte, *line.split())


@pytest.mark.parametrize(
    ("line", "pointer"),
    [
        ("--load-in-4bit", "--gptq-bits 4"),
        ("bench name --load-in-4bit", "--gptq-bits 4"),
        ("perplexity name --text file --load-in-4bit", "--gptq-bits 4"),
        ("--share", "--allow-host"),
        ("--subpath chat", "--allow-host"),
    ],
)
def test_flag_of_other_programs_points_to_ours(halfbyte, line, pointer):
    result = halfbyte(*line.split(), UNKNOWN)
    assert (result.status, result.out) == (2, "")
    assert pointer in result.err


@pytest.mark.parametrize(
    "command", ["", "download", "inspect", "quantize", "convert", "doctor", "bench", "perplexity"]
)
def test_command_has_help(halfbyte, command):
    result = halfbyte(*command.split(), "--help")
    assert result.status == 0
    assert f"halfbyte {command}" in result.out
