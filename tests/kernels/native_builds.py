"""Other builds of the native module than the installed one."""

import importlib.util
import marshal
import os
import subprocess
import sys
import sysconfig
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
CHECKOUT = HERE.parents[1]
EMULATION = (
    "-mavx2",
    "-mf16c",
    "-mfma",
    "-Wno-psabi",
    f'-DHALFBYTE_EMULATE_X86="{HERE / "x86_emulation.h"}"',
)
FILES = {"avx512-vnni": "avx512", "avx512": "avx512_bw", "avx-vnni": "avx_vnni"}  # where the name differs


def build_native(folder, instruction_sets, *flags, compiler="c++", emulated=(), kernel_flags=()):
    """Leaves out the other instruction sets."""
    command = [
        compiler,
        "-std=c++17",
        "-fPIC",
        "-pthread",
        "-ffp-contract=off",
        "-fvisibility=hidden",
        *flags,
    ]
    command += [f"-I{sysconfig.get_path('include')}", "-DPy_LIMITED_API=0x030B0000"]

    names = {f"isa_{FILES.get(name, name)}": name for name in instruction_sets}
    sources = list((CHECKOUT / "kernels/cpu/csrc").glob("*.cpp"))
    left_out = [source for source in sources if source.stem.startswith("isa_") and source.stem not in names]
    absent = "".join(f"const Kernels* {source.stem[4:]}_kernels() {{ return 0; }}" for source in left_out)
    (folder / "absent.cpp").write_text(f"namespace halfbyte {{ struct Kernels; {absent} }}")

    def compile_source(source):
        name = names.get(source.stem)
        own_flags = *(kernel_flags if name else ()), *(EMULATION if name in emulated else ())
        subprocess.run([*command, *own_flags, "-c", source, "-o", folder / f"{source.stem}.o"], check=True)
        return folder / f"{source.stem}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_source, {*sources, folder / "absent.cpp"} - {*left_out}))
    subprocess.run([*command, "-shared", *objects, "-o", folder / "_native.so"], check=True)
    return folder / "_native.so"


def with_emulation(folder, instruction_sets, emulated):
    flags = {"emulated": emulated, "kernel_flags": ("-O1",)}
    library = build_native(folder, instruction_sets, "-DUNROLLED_FOR=for", **flags)
    spec = importlib.util.spec_from_file_location("_native", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def sanitized(folder, instruction_sets, emulated):
    flags = ("-O1", "-g", "-DUNROLLED_FOR=for", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    build_native(folder, instruction_sets, *flags, "-D_GLIBCXX_ASSERTIONS", emulated=emulated)
    # The sanitizer has to load first, and to find the C++ runtime when it does.
    names = ("libasan.so", "libstdc++.so")
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip() for name in names
    ]
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
    }
    return RemoteNative([sys.executable], folder, environment)


def for_arm(folder, instruction_sets):
    build_native(folder, instruction_sets, "-O3", compiler="aarch64-linux-gnu-g++")
    root = CHECKOUT / "build/arm64"
    processor = "max,sve=off,pauth=off"  # it has i8mm; the other two are slow to emulate
    return RemoteNative(["qemu-aarch64", "-cpu", processor, "-L", root, root / "usr/bin/python3"], folder, {})


class RemoteNative:
    """Stands in for the native module, and has another process make each call.

    A run copies the rows in use of the program's buffers there and back.
    """

    def __init__(self, python, folder, environment):
        command = [*python, "-S", HERE / "remote_worker.py", folder]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | environment)
        self._buffers = defaultdict(dict)  # by program, then by address; keeping them keeps addresses unique
        self._turn = threading.Lock()

    def __getattr__(self, name):
        return partial(self._call, name)

    def _call(self, name, *arguments):
        buffers = self._buffers[arguments[0]["handle"]] if name.startswith(("add_", "run")) else {}
        in_use = {key: array[: len(arguments[1])] for key, array in buffers.items() if name == "run"}
        contents = {key: rows.tobytes() for key, rows in in_use.items()}
        request = marshal.dumps((name, _portable(arguments, buffers), contents), 4)
        with self._turn:
            self._process.stdin.write(len(request).to_bytes(8, "little") + request)
            self._process.stdin.flush()
            size = self._process.stdout.read(8)
            assert size, "the native module's process has died; its report is on stderr"
            result, error, contents = marshal.loads(self._process.stdout.read(int.from_bytes(size, "little")))
        if error:
            raise ValueError(error)
        for key, rows in in_use.items():
            rows[:] = np.frombuffer(contents[key], np.float32).reshape(rows.shape)
        return result


def _portable(value, buffers):
    if isinstance(value, tuple | list):
        return type(value)(_portable(item, buffers) for item in value)
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype != np.float32 or value.ndim != 2:
        return value.tobytes()
    buffers[value.ctypes.data] = value
    return {"buffer": value.ctypes.data, "size": value.nbytes}
