"""The prompt cache on disk, on a model whose logits are wrong whenever a page or a state is."""

import errno
import fcntl
import os
import shutil
import stat
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.modules.engine.cache.disk import folder as folder_module
from halfbyte.modules.engine.cache.disk import restorer, store
from halfbyte.modules.engine.cache.disk.folder import BLOCK_BYTES, ModelFolder, held_bytes, make_private
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.request import Request, Sampling
from tests.engine.cache.strict_runner import KINDS, StrictRunner
from tests.engine.cache.test_state import alone, requests, runners, scored
from tests.engine.fakes import run

DENSE = CacheShape(full_bytes=4)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "prompt_cache"


def started(root, cache=DENSE, entries=1000, model="a", runner=None, **options):
    """An engine with empty memory, as after a restart. Each entry takes one block."""
    runner = runner or StrictRunner.fitted(cache)
    make_private(root)
    (weights := root.with_name(model)).touch()
    disk = store.DiskStore(ModelFolder(root, entries * BLOCK_BYTES, weights), runner.transfer(), model)
    engine = Engine(runner, disk=disk, **options)
    engine.runner = runner
    return engine


def ask(first=1, pages=6, max_tokens=2):
    return Request(
        (first, *(n % 200 for n in range(32 * pages + 19))), max_tokens, Sampling(seed=1), logprobs=0
    )


def reused(engine, request, finish=True):
    """Checks the reply against a model with no cache, and gives the tokens that were not computed."""
    events = run(engine, request)
    assert scored(events) == alone(engine.runner, request)
    if finish:
        engine.saver.finish()
    return events[-1].timings.cache_n


def entries_of(root):
    """The first page first."""
    return sorted(root.glob("*/*.kv"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize("cache", [DENSE, *KINDS.values()], ids=["dense", *KINDS])
def test_a_restart_reuses_what_memory_would_have(root, cache, caplog):
    caplog.set_level("INFO")
    first = ask(pages=10, max_tokens=50)
    reply = [token for token, _ in alone(StrictRunner.fitted(cache), first)]
    turns = [first, first, replace(first, prompt=(*first.prompt, *reply, 5, 6))]
    assert [reused(started(root, cache), turn) for turn in turns] == [0, 320, 384]
    assert "Restored 384 tokens" in caplog.text
    assert reused(started(root, cache, model="b"), first) == 0


@pytest.mark.slow
@settings(max_examples=25)
@given(
    runner=runners(),
    lives=st.lists(st.lists(st.tuples(requests(), st.integers(0, 9)), max_size=3), min_size=2, max_size=3),
    entries=st.sampled_from([5, 100]),
    damaged=st.lists(st.integers(0, 20), max_size=2),
    step_pages=st.sampled_from([1, 16]),
)
def test_no_restart_bound_or_damage_changes_a_result(runner, lives, entries, damaged, step_pages):
    cache, limits = runner.spec.cache, replace(runner.limits, slots=max(2, runner.limits.slots))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(restorer, "STEP_PAGES", step_pages)
        root = Path(folder, "prompt_cache")
        for jobs in (*lives, lives[0]):
            fresh, events = StrictRunner(cache, limits, runner.profile), defaultdict(list)
            engine, step = started(root, entries=entries, runner=fresh, speculate=3), 0
            while step < 10 or engine.busy:
                for request_id, (request, start) in enumerate(jobs):
                    if step == start:
                        engine.submit(request_id, request)
                for request_id, event in engine.step():
                    events[request_id].append(event)
                engine.saver.save()
                step += 1
            engine.saver.finish()
            assert [scored(events[n]) for n in range(len(jobs))] == [alone(fresh, each) for each, _ in jobs]
            assert (engine.pool.used_pages, engine.state.window_pages.used, engine.state.slots.used) == (
                0,
                0,
                0,
            )
            assert held_bytes(root) <= entries * BLOCK_BYTES
            for index, path in enumerate(entries_of(root)):
                if index in damaged:
                    flip(path, -1)


def flip(path, index):
    data = bytearray(path.read_bytes())
    data[index] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a bit of the page": lambda path, other: flip(path, -5),
    "a newer version": lambda path, other: flip(path, 9),
    "empty": lambda path, other: path.write_bytes(b""),
    "truncated": lambda path, other: path.write_bytes(path.read_bytes()[:-1]),
    "longer": lambda path, other: path.write_bytes(path.read_bytes() + b"\n"),
    "another page's": lambda path, other: shutil.copy(other, path),
    "a pipe": lambda path, other: (path.unlink(), os.mkfifo(path)),
    "a folder": lambda path, other: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_named_dropped_and_computed_again(root, damage, caplog):
    reused(started(root), ask())
    other, _, path, *_ = entries_of(root)
    DAMAGE[damage](path, other)
    assert reused(started(root), ask()) == 64
    assert f"{path} of the prompt cache" in caplog.text
    assert reused(started(root), ask()) == (64 if damage == "a folder" else 192)


def test_the_least_recently_used_goes_first_whichever_model_and_process_has_it(root):
    first, second = started(root, entries=12), started(root, entries=12, model="b")
    for engine, request in ((first, ask(1)), (second, ask(2)), (first, ask(1)), (second, ask(3, pages=4))):
        reused(engine, request)
    assert len(entries_of(root)) == 12
    assert reused(started(root), ask(1)) == 192
    assert reused(started(root, model="b"), ask(2)) == 64


def test_a_prompt_that_is_too_large_keeps_its_start_and_so_does_a_lower_bound(root, caplog):
    reused(started(root, entries=4), ask())
    assert caplog.text.count("no room") == 1
    assert reused(started(root, entries=4), ask()) == 128
    started(root, entries=2).saver.finish()
    assert reused(started(root), ask()) == 64


def test_a_wrong_clock_a_spoilt_count_and_a_killed_writer_do_not_last(root):
    engine = started(root, entries=6)
    reused(engine, ask(1))
    for path in entries_of(root):
        os.utime(path, (time.time() + 1e6,) * 2)
    (root / "usage").write_text("1 -5 and more than was ever written here")
    (root / "partial").write_text("half")
    (root / "notes.txt").write_text("mine")
    reused(engine, ask(2))
    assert len(entries_of(root)) == 6 and reused(started(root), ask(2)) == 192
    assert {path.name for path in root.iterdir() if path.is_file()} == {"usage", "notes.txt"}


def test_a_disk_that_fails_or_is_nearly_full_fails_no_request(root, monkeypatch, caplog):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", full)
        reused(started(root), ask())
    assert caplog.text.count("No space left") == 1 and not (root / "partial").exists()

    def usage(path):
        return SimpleNamespace(free=folder_module.SPARED_BYTES + 3 * BLOCK_BYTES - held_bytes(root))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    assert [reused(started(root), ask()) for _ in range(2)] == [0, 96]


def test_a_disk_that_hangs_holds_up_no_step_and_little_memory(root, monkeypatch):
    monkeypatch.setattr(store, "PENDING_BYTES", 3 * BLOCK_BYTES)
    engine, copied = started(root), []
    engine.saver.finish()
    read = (transfer := engine.saver._store.transfer).read
    transfer.read = lambda *item: copied.append(item) or read(*item)
    with (root / "usage").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for first in (1, 2):
            reused(engine, ask(first), finish=False)
            engine.saver.save()
        assert len(copied) == 3 and not entries_of(root)
    engine.saver.finish()
    assert len(entries_of(root)) == 12


def test_a_stream_goes_on_while_a_long_prompt_is_restored(root):
    reused(started(root), long := ask(pages=40))
    engine = started(root)
    engine.submit(0, Request((9,), 50))
    engine.step()
    engine.submit(1, long)
    for _ in range(3):
        engine.step()
    assert [len(batch.tokens) for batch in engine.runner.batches] == [1, 1, 1, 21]


def test_only_the_owner_can_read_it_even_after_it_is_cleared_in_use(root):
    root.mkdir(0o777)
    earlier = os.umask(0)
    try:
        engine = started(root)
        assert stat.S_IMODE(root.stat().st_mode) == 0o700
        reused(engine, ask())
        shutil.rmtree(root)
        reused(engine, ask())
    finally:
        os.umask(earlier)
    assert len(entries_of(root)) == 6
    assert not any(path.stat().st_mode & 0o077 for path in (root, *root.rglob("*")))


def test_another_users_folder_is_refused(root, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(HalfbyteError, match="other users could read"):
        make_private(root)


def test_a_model_that_is_deleted_in_use_gets_no_entry_and_the_log_says_why(root, caplog):
    engine = started(root)
    root.with_name("a").unlink()
    reused(engine, ask())
    assert not entries_of(root) and caplog.text.count("a has gone") == 1 and "no room" not in caplog.text


def test_the_entries_of_a_deleted_model_go_at_the_next_load(root):
    for model in "ab":
        reused(started(root, model=model), ask())
    root.with_name("a").unlink()
    assert reused(started(root, model="b"), ask()) == 192
    assert len(entries_of(root)) == 6
