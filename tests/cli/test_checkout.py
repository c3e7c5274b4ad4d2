"""transformers probes for a top-level `kernels` package, and in the checkout it may find our folder."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server_process import CHECKOUT

pytestmark = pytest.mark.slow

PROBE = """
from transformers.models.llama.modeling_llama import LlamaForCausalLM
import kernels
print(kernels.__path__[0])
"""


@pytest.mark.parametrize("with_theirs", [True, False])
def test_transformers_imports_from_the_root_with_and_without_hugging_faces_kernels(with_theirs, tmp_path):
    installed = [Path(folder) for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))]
    entries = {entry.name: entry for folder in reversed(installed) for entry in folder.glob("*")}
    assert "kernels" in entries, "install the `test` extra, as ./test.sh does"
    for name, entry in entries.items():
        if with_theirs or name.partition("-")[0] != "kernels":
            (tmp_path / name).symlink_to(entry)
    # -S leaves the real site-packages off the path, so the links stand in for it.
    done = subprocess.run(
        [sys.executable, "-S", "-c", PROBE],
        cwd=CHECKOUT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == str((tmp_path if with_theirs else CHECKOUT) / "kernels")
