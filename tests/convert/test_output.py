"""Output appears whole or not at all, and costs nothing that was there."""

import json
import logging
import os
import resource
import shutil
import signal

import pytest

from halfbyte.modules.cli import progress
from halfbyte.modules.convert import shards, writer
from halfbyte.modules.convert.output import ConvertError, output_folder
from tests.convert.commands import convert, snapshot
from tests.tiny_models import build_model


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("neox"), "gpt_neox")


@pytest.fixture
def source(original, tmp_path):
    """With an occupied folder, `out`, beside it."""
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    return shutil.copytree(original, tmp_path / "source")


@pytest.mark.parametrize("to", ["float", "fastertransformer"])
def test_only_force_replaces_a_folder(source, tmp_path, capsys, to):
    before, original = snapshot(tmp_path), snapshot(source)
    assert convert(source, "--to", to, "--out", tmp_path / "out") == 1
    assert "--force" in capsys.readouterr().err and snapshot(tmp_path) == before
    assert convert(source, "--to", to, "--out", tmp_path / "out", "--force") == 0
    assert not (tmp_path / "out/notes.txt").exists() and snapshot(source) == original
    assert sorted(os.listdir(tmp_path)) == ["out", "source"]


@pytest.mark.parametrize("out", ["source", "source/inside", ".", "link", "out/../source", "out/notes.txt"])
def test_not_even_force_touches_the_source(source, tmp_path, out):
    (tmp_path / "link").symlink_to(source)
    before = snapshot(tmp_path)
    assert convert(source, "--to", "float", "--out", tmp_path / out, "--force") == 1
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["other", "llama-multi-gpu"])
def test_force_never_deletes_a_folder_of_models(source, tmp_path, capsys, name):
    shutil.copytree(source, tmp_path / "out" / name)
    assert convert(source, "--to", "float", "--out", tmp_path / "out", "--force") == 1
    assert "holds other models" in capsys.readouterr().err


@pytest.mark.parametrize("to", ["float", "fastertransformer"])
def test_a_write_that_fails_is_named_and_keeps_the_old_folder(source, tmp_path, capsys, to):
    before, limits = snapshot(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        status = convert(source, "--to", to, "--out", tmp_path / "out", "--force")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "File too large" in capsys.readouterr().err
    assert snapshot(tmp_path) == before


def test_a_full_disk_is_called_that(source, tmp_path, capsys, monkeypatch):
    def save_file(*arguments):
        raise shards.SafetensorError(
            "Error while serializing: I/O error: No space left on device (os error 28)"
        )

    monkeypatch.setattr(shards, "save_file", save_file)
    assert convert(source, "--to", "float", "--out", tmp_path / "new") == 1
    assert "the disk is full" in capsys.readouterr().err


def test_sigterm_leaves_nothing(source, tmp_path, monkeypatch):
    before = snapshot(tmp_path)
    monkeypatch.setattr(writer, "write_shards", lambda *arguments: signal.raise_signal(signal.SIGTERM))
    assert convert(source, "--to", "float", "--out", tmp_path / "out", "--force") == 130
    assert snapshot(tmp_path) == before


def test_what_a_killed_run_left_is_put_right_and_a_second_writer_is_refused(tmp_path):
    for name in (".out.writing", ".out.old"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    with pytest.raises(ConvertError, match="already exists"), output_folder(tmp_path / "out", []) as folder:
        assert not list(folder.iterdir())
        with pytest.raises(ConvertError, match="another process"), output_folder(tmp_path / "out", [], True):
            pass
        assert folder.exists()
    assert snapshot(tmp_path) == {"out": False, "out/file": b".out.old"}


def test_progress_as_json_lines(source, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HALFBYTE_PROGRESS", "json")
    assert convert(source, "--to", "float", "--out", tmp_path / "new") == 0
    first, *_, last = map(json.loads, capsys.readouterr().out.splitlines())
    assert (first["done"], last) == (0, {"task": "Writing", "done": 9, "total": 9})


def test_progress_in_a_log_is_occasional_and_has_the_time_left(caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    clock = iter(range(0, 1000, 4))
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with progress.show_progress() as report:
        for done in range(50, 56):
            report("Quantizing", done, 100)
    assert caplog.messages == ["Quantizing: 52%, 0:03:12 left", "Quantizing: 55%, 0:03:00 left"]


def test_an_unreadable_source_is_not_blamed_on_the_output(source, tmp_path, capsys):
    (source / "merges.txt").mkdir()  # root can read any file, but nobody can copy a folder as one
    assert convert(source, "--to", "float", "--out", tmp_path / "new") == 1
    assert f"cannot read {source / 'merges.txt'}" in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["out", "source"]
