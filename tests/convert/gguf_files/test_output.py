"""Where `convert --to gguf` writes, and what it leaves when it cannot."""

import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from halfbyte.loaders.sources.gguf.header import read_header
from halfbyte.modules.convert.gguf import writer
from halfbyte.modules.convert.output import ConvertError, output_file
from tests.convert.commands import convert, snapshot
from tests.loaders.families.models import tensors_of
from tests.tiny_models import edit_json, edit_tensors


@pytest.fixture
def source(folder_of, tmp_path, out):
    """With an occupied file, `out`, beside it."""
    out.write_text("mine")
    return shutil.copytree(folder_of("llama"), tmp_path / "source")


@pytest.mark.slow
def test_the_default_is_a_folder_that_is_served_by_its_name(source, tmp_path, capsys):
    assert (
        convert("source", "--model-dir", tmp_path, "--to", "gguf", "--dtype", "bf16", "--do-generation") == 0
    )
    assert os.listdir(tmp_path / "source-gguf") == ["source-BF16.gguf"]
    assert capsys.readouterr().out.startswith("The capital of France is")
    assert convert("source-gguf", "--model-dir", tmp_path, "--to", "float") == 0


def test_only_force_replaces_a_file(source, tmp_path, out, capsys):
    assert convert(source, "--to", "gguf", "--out", out) == 1
    assert "--force" in capsys.readouterr().err and out.read_text() == "mine"
    assert convert(source, "--to", "gguf", "--out", out, "--force") == 0
    assert read_header(out).file_type == "F16" and sorted(os.listdir(tmp_path)) == ["out.gguf", "source"]
    assert convert(out, "--to", "gguf", "--out", out, "--force") == 1
    assert "would change the source" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("source/inside.gguf", "would change the source"),
        ("folder.gguf", "is not a file"),
        ("a-00001-of-00002.gguf", "named like a shard"),
        ("out.gguf/below.gguf", "cannot write"),
    ],
)
def test_not_even_force_takes_a_bad_place(source, tmp_path, capsys, name, reason):
    (tmp_path / "folder.gguf").mkdir()
    before = snapshot(tmp_path)
    assert convert(source, "--to", "gguf", "--out", tmp_path / name, "--force") == 1
    assert reason in capsys.readouterr().err and snapshot(tmp_path) == before


def test_a_write_that_fails_or_is_stopped_keeps_the_old_file(source, tmp_path, out, capsys, monkeypatch):
    before, limits = snapshot(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        status = convert(source, "--to", "gguf", "--out", out, "--force")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "File too large" in capsys.readouterr().err
    monkeypatch.setattr(writer, "require_finite", lambda _: signal.raise_signal(signal.SIGTERM))
    assert convert(source, "--to", "gguf", "--out", out, "--force") == 130
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(("value", "reason"), [(1e6, "that F16 cannot hold"), (torch.nan, "is damaged")])
def test_weights_that_cannot_be_written_are_named(source, out, capsys, value, reason):
    name = "model.layers.1.mlp.up_proj.weight"
    edit_tensors(source / "model.safetensors", {name: torch.full(tensors_of(source)[name].shape, value)})
    assert convert(source, "--to", "gguf", "--out", out, "--force", "--dtype", "fp16") == 1
    error = capsys.readouterr().err
    assert "layers.1.mlp.up_proj" in error and reason in error and out.read_text() == "mine"


@pytest.mark.slow
def test_a_model_of_no_family_is_refused(source, out, capsys):
    edit_json(
        source / "config.json", model_type="helium", architectures=["HeliumForCausalLM"], rope_parameters=None
    )
    edit_tensors(
        source / "model.safetensors", {name: None for name in tensors_of(source) if "o_proj.bias" in name}
    )
    assert convert(source, "--to", "gguf", "--out", out, "--force") == 1
    assert "runs through transformers, and only" in capsys.readouterr().err


def test_bf16_is_for_gguf_alone(source, capsys):
    assert convert(source, "--to", "float", "--dtype", "bf16") == 2
    assert "--dtype bf16 is for --to gguf" in capsys.readouterr().err


def test_what_a_killed_run_left_is_cleared_and_a_second_writer_is_refused(tmp_path, out):
    (tmp_path / ".out.gguf.writing").write_text("half")
    with output_file(out, []) as path:
        assert path.read_bytes() == b"" and not out.exists()
        with pytest.raises(ConvertError, match="another process"), output_file(out, []):
            pass
        path.write_text("whole")
    assert snapshot(tmp_path) == {"out.gguf": b"whole"}


def test_the_file_types_are_known_without_torch():
    code = "import sys, halfbyte.modules.convert.gguf.mixes; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
