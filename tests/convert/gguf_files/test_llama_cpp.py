"""Our files in llama.cpp's own programs, where those are built."""

import re
import subprocess

import numpy as np
import pytest
import torch

from benchmarks.peer import source_folder
from benchmarks.programs import CACHE
from halfbyte.modules.convert.gguf.mixes import FILE_TYPES, mix
from tests.convert.commands import convert
from tests.convert.gguf_files.models import MODELS, build_case, plan_of
from tests.gguf_writer import Contents
from tests.shared import shared_path
from tests.tiny_models import CORPUS, load, logits_of

PROGRAMS = source_folder(CACHE) / "build-native/bin"
NEEDED = ("llama-perplexity", "llama-quantize", "llama-completion")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all((PROGRAMS / name).exists() for name in NEEDED),
        reason=f"needs {', '.join(NEEDED)} in {PROGRAMS}",
    ),
]

CONTEXT = 64


def run(program, *words):
    command = [PROGRAMS / program, *map(str, words)]
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout + result.stderr


def llama_cpps_scores(path, text, context=CONTEXT, windows=1):
    """Its tokens by window, and its log-probabilities after each of a window's second half but the last."""
    saved, source = path.with_suffix(".logits"), path.with_suffix(".txt")
    source.write_text(text)
    sizes = ("-c", context, "-b", context, "--chunks", windows, "-t", 1, "--no-warmup")
    run("llama-perplexity", "-m", path, "-f", source, "--kl-divergence-base", saved, *sizes)
    with saved.open("rb") as file:
        _, vocabulary, windows = np.fromfile(file, np.int32, 3, offset=len("_logits_"))
        tokens = np.fromfile(file, np.int32, windows * context).reshape(windows, context)
        # A row is a float32 step and a float32 least value, and then a count of steps for each token.
        rows = np.fromfile(file, np.uint16).reshape(windows, context // 2 - 1, -1)
    levels = rows[..., :4].copy().view(np.float32)
    return tokens.tolist(), torch.from_numpy(
        rows[..., 4 : 4 + vocabulary] * levels[..., :1] + levels[..., 1:]
    )


def assert_runs_alike(path, limit):
    text = " ".join(CORPUS * 2)
    (tokens,), (expected,) = llama_cpps_scores(path, text)
    model = load(path, "cpu", threads=1)
    assert tokens == model.tokenizer.encode(text)[:CONTEXT]
    scores = logits_of(model, tokens)[CONTEXT // 2 : -1].log_softmax(-1)
    likely = scores > scores.amax(-1, keepdim=True) - 15  # it stores no less than 16 below the highest
    assert (scores - expected)[likely].square().mean().sqrt() < limit * scores.std()


@pytest.mark.parametrize("case", MODELS)
def test_it_gives_our_tokens_and_scores(file_of, case):
    assert_runs_alike(file_of(case), 0.01)


def test_it_runs_gptq_weights(out):
    assert convert(shared_path("checkpoints/llama-dynamic"), "--to", "gguf", "--out", out) == 0
    assert_runs_alike(out, 0.05)  # both round the activations


def test_it_applies_the_chat_template(file_of):
    flags = ("--jinja", "-st", "-sp", "-n", 1, "-t", 1, "--no-warmup", "--verbose-prompt")
    printed = run("llama-completion", "-m", file_of("llama"), "-sys", "Be brief.", "-p", "Hello", *flags)
    chat = (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    )
    assert chat in printed


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", {"num_hidden_layers": 17, "num_key_value_heads": 1, "intermediate_size": 288}),
        ("granitemoe", {"num_hidden_layers": 9, "num_local_experts": 8, "intermediate_size": 48}),
    ],
)
def test_a_mix_is_llama_quantizes(tmp_path, out, case, changes):
    folder = build_case(tmp_path / "model", case, hidden_size=256, **changes)
    assert convert(folder, "--to", "gguf", "--out", out) == 0
    assert_mixes_alike(out)


def assert_mixes_alike(path):
    """A dry run lists each tensor's type. Any importance matrix will do for it."""
    plan, imatrix = plan_of(path), path.with_suffix(".imatrix.gguf")
    keys = {
        "general.architecture": "llama",
        "imatrix.datasets": ["a"],
        "imatrix.chunk_count": 1,
        "imatrix.chunk_size": 1,
    }
    Contents(keys, {f"a.weight.{part}": np.ones(1, np.float32) for part in ("in_sum2", "counts")}).write(
        imatrix
    )
    for file_type in FILE_TYPES:
        printed = run("llama-quantize", "--dry-run", "--imatrix", imatrix, path, file_type, 1)
        listed = re.findall(r"\] (\S+) +- \[.*type = +(\w+), .*?(?:\((\w+)\))?$", printed, re.MULTILINE)
        types = plan.tensor_types(mix(plan, file_type))
        assert {name: (new or old).upper() for name, old, new in listed} == {
            name: one.name for name, one in types.items()
        }, file_type
