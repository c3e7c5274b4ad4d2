"""Prints the installed torch's version and its CUDA's major version, without the seconds of an import."""

import runpy
from importlib.util import find_spec
from pathlib import Path

if (spec := find_spec("torch")) and spec.origin:
    facts = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    print(facts["__version__"], (facts["cuda"] or "").partition(".")[0])
