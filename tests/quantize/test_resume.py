import errno
import os
import signal
import subprocess
import sys

import pytest

from halfbyte.modules.quantize import targets
from halfbyte.modules.quantize.layers import LayerQuantizer
from tests.quantize.conftest import SMALL, contents, quantize

pytestmark = pytest.mark.slow

# The real command, killed once the second block's linears are saved and its activations are not.
KILLED_COMMAND = """
import os, signal, sys
from halfbyte.modules.cli.main import main
from halfbyte.modules.quantize.saved_work import SavedWork

save = SavedWork._save
def save_or_die(work, name, tensors, *rest):
    if name == "state" and tensors["blocks"] == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    save(work, name, tensors, *rest)
SavedWork._save = save_or_die
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def uninterrupted(llama, tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted") / "out"
    assert quantize(llama, out) == 0
    return contents(out)


@pytest.fixture
def blocks(monkeypatch):
    """Gathers the index of each block that is quantized."""
    indices, original = [], LayerQuantizer.quantize
    monkeypatch.setattr(
        LayerQuantizer, "quantize", lambda self, i, *rest: indices.append(i) or original(self, i, *rest)
    )
    return indices


def stop_while_writing(llama, out, error, *flags):
    def fail(*arguments, **keywords):
        raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(targets, "write_quantized", fail)
        assert quantize(llama, out, *flags)
    assert not out.exists()


def test_a_killed_run_goes_on_to_the_same_bytes(llama, tmp_path, uninterrupted, blocks):
    out = tmp_path / "out"
    command = [sys.executable, "-c", KILLED_COMMAND, "quantize", llama, "--out", out, *map(str, SMALL)]
    assert subprocess.run(command, timeout=120).returncode == -signal.SIGKILL
    assert not out.exists()
    assert quantize(llama, out) == 0
    assert blocks == [1]
    assert contents(out) == uninterrupted
    assert list(tmp_path.iterdir()) == [out]


def test_a_full_disk_loses_no_work(llama, tmp_path, uninterrupted, blocks, capsys):
    stop_while_writing(llama, tmp_path / "out", OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    assert "the disk is full" in capsys.readouterr().err
    assert quantize(llama, tmp_path / "out") == 0
    assert blocks == [0, 1]
    assert contents(tmp_path / "out") == uninterrupted


@pytest.mark.parametrize("change", ["settings", "text", "model", "damage"])
def test_work_that_does_not_fit_is_done_again(llama, text, tmp_path, uninterrupted, blocks, change):
    flags = {"settings": ["--no-sym"], "text": ["--calibration", text]}.get(change, [])
    stop_while_writing(llama, tmp_path / "out", KeyboardInterrupt(), *flags)
    if change == "model":
        (llama / "model.safetensors").touch()
    elif change == "damage":
        os.truncate(tmp_path / ".out.quantizing/matrix-model.layers.0.mlp.up_proj.safetensors", 500)
    assert quantize(llama, tmp_path / "out") == 0
    assert blocks == [0, 1, 0, 1]
    assert contents(tmp_path / "out") == uninterrupted
