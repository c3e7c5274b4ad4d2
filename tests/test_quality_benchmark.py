"""The quality benchmark's texts, kept steps, tables and chart."""

import json
from xml.etree import ElementTree

import pytest

from benchmarks.quality.chart import size_chart
from benchmarks.quality.llama_cpp import read_score
from benchmarks.quality.report import by_model, gguf_table, read_results
from benchmarks.quality.texts import CALIBRATION_CODE, TEST_CODE, TESTS, WINDOW, make_texts
from benchmarks.quality.work import kept_file
from halfbyte.loaders.tokenizer.tokenizer import load_tokenizer
from tests.tiny_models import CHATML, write_tokenizer


def result(side, file_type, size_bytes, divergences, texts="aaaa"):
    scores = {test: {"kl": each} for test, each in zip(TESTS, divergences, strict=True)}
    names = {"part": "gguf", "model": "a<b", "texts": texts, "side": side, "type": file_type}
    return names | {"size_bytes": size_bytes, "scores": scores}


PEER = result("peer", "Q4_K_M", 100_000_000, (0.1, 0.2, 0.3))
OURS = result("ours", "Q4_K_M", 100_000_032, (0.11, 0.1, 0.09))
BY_SIZE = result("ours", "target-bits", 99_000_000, (0.02, 0.04, 0.09))


def test_the_texts_fill_their_windows_and_calibration_holds_no_test(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, chat_template=CHATML))
    for name in (*CALIBRATION_CODE, *TEST_CODE):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("".join(f"int {name}_{line};\n" for line in range(500)))
    validation, test = ("".join(f"{word} <unk> {line}\n" for line in range(3000)) for word in ("seen", "new"))
    texts = make_texts(tokenizer, validation, test, tmp_path, windows=16, test_windows=4)
    assert len(tokenizer.encode(texts.calibration)) // WINDOW == 16
    assert all(part in texts.calibration for part in ("seen", "<|im_start|>", "self.", "ggml-alloc"))
    assert "<unk>" not in texts.calibration
    for text in texts.tests.values():
        assert len(tokenizer.encode(text)) // WINDOW == 4
        assert not [line for line in text.splitlines() if len(line) > 80 and line in texts.calibration]
    assert not set(CALIBRATION_CODE) & set(TEST_CODE)


def test_a_step_that_failed_is_done_again_and_one_that_ended_is_not(tmp_path):
    def fail(partial):
        partial.write_text("half")
        raise SystemExit

    with pytest.raises(SystemExit):
        kept_file(tmp_path / "step", fail)
    kept_file(tmp_path / "step", lambda partial: partial.write_text("whole"))
    assert kept_file(tmp_path / "step", fail).read_text() == "whole"


def test_the_table_gives_ratios_and_says_when_our_file_is_larger():
    same_type, by_size = gguf_table([PEER, OURS, BY_SIZE]).splitlines()[2:4]
    assert "(32 bytes larger)" in same_type
    assert same_type.endswith("| 0.1000 / 0.2000 | **0.50** | 1.10 |")
    assert "| 99.0 / 100.0 |" in by_size
    assert by_size.endswith("| **0.25** | 0.30 |")


def test_results_of_other_folders_merge_but_never_across_texts(tmp_path):
    for name, each in {"peer": PEER, "ours": OURS, "other": OURS | {"texts": "bbbb"}}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.json").write_text(json.dumps(each))
    assert "**0.50**" in gguf_table(read_results([tmp_path / "peer", tmp_path / "ours"]))
    assert "**" not in gguf_table(read_results([tmp_path / "peer", tmp_path / "other"]))


def test_the_chart_puts_less_divergence_lower_and_takes_a_single_file():
    def height(results):
        return float(ElementTree.fromstring(size_chart(by_model(results))).find("{*}g/{*}circle").get("cy"))

    assert height([PEER, OURS]) > height([OURS]) > height([BY_SIZE, OURS])


def test_output_without_a_divergence_is_an_error():
    with pytest.raises(SystemExit, match="inconsistent vocabulary"):
        read_score("kl_divergence: inconsistent vocabulary (10 vs 12)")
