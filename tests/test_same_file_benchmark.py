"""The benchmark against the peers, with stand-ins for their programs."""

from dataclasses import replace
from functools import partial
from itertools import count
from xml.etree import ElementTree

import pytest

from benchmarks.chart import ratio_chart
from benchmarks.programs import Work
from benchmarks.same_file import race
from benchmarks.same_file.ours import CopiedPrompts, Loading, held_bytes
from benchmarks.same_file.peers import IK, LLAMA_CPP, first_settings, variants
from benchmarks.same_file.report import ratios, table
from benchmarks.same_file.results import Record, Results, Round, Setup, read_results, resume_results
from benchmarks.same_file.rows import ROWS
from benchmarks.same_file.run import Run
from halfbyte.kernels.transfer import Kept
from halfbyte.modules.engine.speed import Stopwatch
from tests.gguf_writer import tiny_llama

SETUP = Setup("Some Xeon", 1, {LLAMA_CPP: "b1", IK: "abc"})
TINY = replace(ROWS["decode-1b"], work=Work(new_tokens=2))


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return tiny_llama("Q4_K").write(tmp_path_factory.mktemp("model") / "tiny.gguf")


def finalists(row, rate_of, passes):
    first, done = [each for peer in SETUP.peers for each in first_settings(peer, row)], []
    left = partial(race.field, first, partial(variants, row=row), done, row.long)
    for index in range(passes):
        done.append({str(each): rate_of(str(each), index) for each in left()})
    return [str(each) for each in left()], done


def speed(name):
    return 10 * (1 + name.startswith(IK)) + 3 * ("-rtr 0" in name) + ("-fa 1" in name) + ("-ub 1024" in name)


def test_the_race_finds_a_variant_despite_one_slow_trial_and_drops_a_slow_peer_at_once():
    def rate_of(name, index):
        return speed(name) * (0.85 if index == 0 and "-fa 1 -rtr 0" in name else 1) * (1 + index)

    left, passes = finalists(ROWS["prefill-8k"], rate_of, race.TRIALS)
    assert [speed(name) for name in left] == [24]
    assert all(name.startswith(IK) for name in passes[1])
    left, _ = finalists(ROWS["prefill-8k"], lambda name, _: speed(name), race.TRIALS)
    assert left == [f"{IK} -fa 1 -rtr 0 -ub 1024"]


def test_a_close_race_goes_on_into_the_rounds():
    assert len(finalists(TINY, lambda *_: 10, race.TRIALS)[0]) == 3
    assert len(finalists(TINY, lambda *_: 10, race.TRIALS + 3)[0]) == 1


def test_every_setting_of_the_8_bit_row_has_8_bit_keys_and_values():
    _, passes = finalists(ROWS["decode-32k"], lambda *_: 10, 2)
    assert all("-ctk q8_" in name and "-ctv q8_" in name for rates in passes for name in rates)


class FakeBuild:
    def __init__(self, peer, calls, stop_at):
        self.peer, self.calls, self.stop_at = peer, calls, stop_at

    def rate(self, flags, gguf, work, threads):
        if next(self.calls) == self.stop_at:
            raise KeyboardInterrupt
        if "-mqkv" in flags:
            raise SystemExit("llama-bench failed")
        return speed(f"{self.peer} {flags}")


def measure(path, gguf, rounds, commit="c1", stop_at=None):
    """Gives how often a peer ran."""
    calls = count()
    builds = {(peer, False): FakeBuild(peer, calls, stop_at) for peer in SETUP.peers}
    run = Run(resume_results(path, SETUP), commit, builds, lambda *_: gguf, lambda: 1e12)
    run.trials("decode-1b", TINY)
    run.rounds("decode-1b", TINY, rounds)
    return next(calls)


def test_a_stopped_run_resumes_and_never_mixes_commits_in_a_row(tmp_path, gguf, capsys):
    path, calls = tmp_path / "results.json", measure(tmp_path / "whole.json", gguf, 5)
    assert "-mqkv 1 is out of the race: llama-bench failed" in capsys.readouterr().err
    with pytest.raises(KeyboardInterrupt):
        measure(path, gguf, 5, stop_at=calls - 1)
    kept = read_results(path).records["decode-1b"].rounds
    assert measure(path, gguf, 5) == 1
    assert read_results(path).records["decode-1b"].rounds[:-1] == kept
    assert measure(path, gguf, 5, "c2") == 0
    measure(path, gguf, 6, "c2")
    record = read_results(path).records["decode-1b"]
    assert (record.commit, len(record.rounds)) == ("c2", 6) and record.rounds[0] != kept[0]


def test_results_of_another_setup_or_a_damaged_file_are_refused_and_kept(tmp_path):
    path = tmp_path / "results.json"
    Results(path, SETUP, {}).save()
    with pytest.raises(SystemExit, match=r"threads=1.*threads=2"):
        resume_results(path, replace(SETUP, threads=2))
    for text in ("{", "[]", '{"version": 2}'):
        path.write_text(text)
        with pytest.raises(SystemExit, match="name another --results"):
            resume_results(path, SETUP)
        assert path.read_text() == text


def test_a_ratio_is_the_median_of_the_rounds_against_the_fastest_finalist(tmp_path):
    speeds = (30, 20, 19), (60, 30, 31), (40, 40, 20)
    rounds = [Round(ours, {"ik -a": a, "ik -b": b}, ours, 50) for ours, a, b in speeds]
    rounds[0].peers["ik -dropped"] = 35
    results = Results(tmp_path, SETUP, {"decode-Q2_K": Record([], rounds, "c1", "cpu", 1.04)})
    assert "| Decode | 1.1B shape, Q2_K | 40.0 | 30.0 | 1.50x | 80% | ik `-a` |" in table(results)
    assert "Q2_K 1.04" in table(results)
    assert "1.50x" in ElementTree.fromstring(ratio_chart(ratios(results))).itertext()


def test_the_row_of_the_prompt_cache_is_in_seconds_and_out_of_the_chart(tmp_path):
    rounds = [Round(16000, {"halfbyte --prompt-cache 0": 400})]
    results = Results(tmp_path, SETUP, {"restart": Record([], rounds, "c1", "cpu")})
    assert "| 0.50 s | 20.00 s | 40.00x |" in table(results) and not ratios(results)


@pytest.mark.parametrize("kv_bits", [8, 16])
def test_a_copied_prompt_leaves_no_page_unwritten_and_decode_is_computed(gguf, monkeypatch, kv_bits):
    runner = Loading(gguf, None, False, kv_bits, 1).load(1)
    monkeypatch.setattr(runner, "limits", replace(runner.limits, max_rows=64))
    forward, batches = runner.forward, []
    monkeypatch.setattr(runner, "forward", lambda batch: batches.append(batch) or forward(batch))
    Stopwatch(CopiedPrompts(runner)).decode_rate(3, 320, 1)
    assert [batch.positions.tolist() for batch in batches] == [list(range(64)), [320], [321], [322], [323]]
    pages = batches[-1].page_table[0, :10].tolist()
    contents = [runner.transfer().read(Kept.PAGE, page) for page in pages]
    assert len(set(pages)) == 10 and contents == contents[:2] * 5 and all(map(any, contents))


def test_held_bytes_count_the_token_table(gguf):
    runner = Loading.of(TINY, gguf).load(1)
    table_bytes = runner.spec.vocab_size * 144  # a row is one block of Q4_K
    assert held_bytes(runner, gguf) - runner.weight_bytes == pytest.approx(table_bytes, rel=0.15)
