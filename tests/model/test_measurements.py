import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from halfbyte.loaders.tokenizer.tokenizer import load_tokenizer
from halfbyte.modules.cli.main import main
from tests.tiny_models import BOS_ID, CORPUS, build_model

TEXT = "\n".join(CORPUS * 40)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("models") / "tiny", max_position_embeddings=1100)


def run_json(capsys, *words):
    assert main([*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(("window", "windows"), [(33, 3), (1040, 1)])
def test_perplexity_matches_transformers(folder, tmp_path, capsys, window, windows):
    (tmp_path / "text").write_text(TEXT)
    tokens = torch.tensor(load_tokenizer(folder).encode(TEXT)[: window * windows]).view(windows, window)
    tokens[:, 0] = BOS_ID
    labels = tokens.clone()
    labels[:, : window // 2 + 1] = -100
    loss = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens, labels=labels).loss
    flags = ["--text", tmp_path / "text", "--window", window, "--windows", windows]
    result = run_json(capsys, "perplexity", folder, *flags)
    assert result["perplexity"] == pytest.approx(math.exp(loss.item()), rel=1e-3)
    assert result["scored_tokens"] == (labels != -100).sum()


def test_a_text_scores_the_same_however_it_was_saved(folder, tmp_path, capsys):
    results = set()
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]:
        (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
        results.add(
            run_json(capsys, "perplexity", folder, "--text", tmp_path / "text", "--window", 64)["perplexity"]
        )
    assert len(results) == 1


@pytest.mark.parametrize(
    ("content", "window", "message"),
    [
        (b"", 64, "too few"),
        (b"caf\xe9", 64, "not UTF-8"),
        (b"abc\0d", 64, "NUL"),
        (b"a", 2000, "longer than"),
    ],
)
def test_perplexity_names_what_is_wrong(folder, tmp_path, capsys, content, window, message):
    (tmp_path / "text").write_bytes(content)
    assert main(["perplexity", str(folder), "--text", str(tmp_path / "text"), "--window", str(window)])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        "--shape llama-tiny --act-order --gptq-bits 3",
        "--shape opt-tiny --streams 3 --depth 70 --groupsize -1",
        "--shape opt-tiny --gptq-bits 0 --kernels reference",
        "--gptq-bits 4",
    ],
)
def test_bench_reports_both_rates(folder, capsys, flags):
    subject = [] if "--shape" in flags else [folder]
    result = run_json(capsys, "bench", *subject, *flags.split(), "--prompt-tokens", 40, "--new-tokens", 4)
    assert result["decode_tokens_per_second"] > 0
    assert result["prefill_tokens_per_second"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shape llama-2t", "choose one of"),
        ("--shape llama-tiny --gptq-model-type opt", "a llama shape, not opt"),
        ("--shape llama-tiny --depth 2000", "tokens of context"),
        (
            "--shape llama-tiny --streams 600 --ctx-size 16 --prompt-tokens 0 --new-tokens 2",
            "cannot run at once",
        ),
        ("some-model --act-order", "goes with --shape"),
    ],
)
def test_bench_names_what_is_wrong(capsys, flags, message):
    assert main(["bench", *flags.split()])
    assert message in capsys.readouterr().err
