"""A Gpu whose launches run on the CPU. Everything above the launch itself is the real code."""

import ctypes
import hashlib
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from timeit import timeit

import numpy as np
import torch

from halfbyte.kernels.cuda.gpu import Card, Gpu

EMULATION = Path(__file__).parent / "emulation"
H100 = Card("emulated H100", 90, 132, 228 * 1024)
TURING = Card("emulated T4", 75, 40, 64 * 1024)
REGION_SHIFT, REGION_START, FIRST_TENSOR_REGION = 48, 1 << 40, 2  # as in emulation/machine.h
LETTERS = {np.int32: "i", np.float32: "f"}
POINTER_LETTERS = {torch.int32: "I", torch.float32: "F", torch.float16: "H", torch.uint8: "B"}


class EmulationError(Exception):
    """What a card would punish with a fault, or with wrong results now and then."""


class Compiler:
    """Builds the kernels' own text with a host compiler, once for each text."""

    def __init__(self, folder):
        self._folder = folder
        self._libraries = {}
        self._machine_path = self._build("machine", (EMULATION / "machine.cpp").read_text(), "-O3")
        self.machine = ctypes.CDLL(self._machine_path)
        self.machine.launch.restype = ctypes.c_char_p

    def library(self, source):
        if source not in self._libraries:
            kernels = re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)", source)
            text = "\n".join(['#include "cuda.h"', source, *(f"EXPORT({kernel})" for kernel in kernels)])
            name = hashlib.sha256(source.encode()).hexdigest()[:16]
            self._libraries[source] = ctypes.CDLL(self._build(name, text, "-O1", self._machine_path))
        return self._libraries[source]

    def build_ahead(self, variants):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(self.library, {variant.source() for variant in variants}))

    def _build(self, name, text, *flags):
        source, library = self._folder / f"{name}.cpp", self._folder / f"{name}.so"
        source.write_text(text)
        # A fortified longjmp refuses to change stacks. Each library binds to its own kernel of a shared name.
        common = (
            "-std=c++17 -shared -fPIC -march=native -fno-strict-aliasing -U_FORTIFY_SOURCE -Wl,-Bsymbolic"
        )
        subprocess.run(["c++", *common.split(), f"-I{EMULATION}", source, *flags, "-o", library], check=True)
        return str(library)


class EmulatedGpu(Gpu):
    """`edit_source` and `edit_launch` plant faults. `fused_wins` stands in for the outcome of each timing."""

    def __init__(
        self, compiler, card=H100, reverse=False, edit_source=None, edit_launch=None, fused_wins=False
    ):
        super().__init__(torch.device("cpu"), card)
        self._compiler, self._reverse, self._fused_wins = compiler, reverse, fused_wins
        self._edit_source = edit_source or (lambda source: source)
        self._edit_launch = edit_launch or (lambda launch: launch)
        self._graph = None
        self.launches = []

    def empty(self, *shape, dtype=torch.float32):
        """Poisoned: all ones are a NaN in every float type."""
        tensor = super().empty(*shape, dtype=dtype)
        tensor.flatten().view(torch.uint8).fill_(255)
        return tensor

    def active(self):
        return nullcontext()

    def compile_ahead(self, variants):
        pass

    def upload(self, values, to):
        assert self._graph is None, "a graph would replay this step's values for ever"
        assert values.dtype == np.int32
        to.copy_(torch.from_numpy(values))

    def multiply(self, x, weights, out):
        assert (x.dtype, weights.dtype, out.dtype) == (torch.float16, torch.float16, torch.float32)
        self._queue(lambda: out.copy_(x.float() @ weights.float().T))

    def record(self, work):
        work()
        self._graph = graph = []  # as on a card, a capture runs nothing and freezes every argument
        work()
        self._graph = None
        return lambda: [node() for node in graph]

    def is_faster(self, first, second):
        return self._fused_wins

    def milliseconds(self, work, repeats=1):
        return 1000 * timeit(work, number=1)

    def launch(self, launch):
        self.launches.append(launch)
        super().launch(self._edit_launch(launch))

    def _start(self, launch, scalars):
        if launch.variant not in self._kernels:
            self._kernels[launch.variant] = self._compiler.library(self._edit_source(launch.variant.source()))
        library = self._kernels[launch.variant]
        self._check(launch, scalars, library)
        words, regions = [], []
        for argument, scalar in zip(launch.arguments, scalars, strict=True):
            word = int.from_bytes(scalar.tobytes(), "little")
            if isinstance(argument, torch.Tensor):
                last = sum(
                    (size - 1) * stride
                    for size, stride in zip(argument.shape, argument.stride(), strict=True)
                )
                regions.append((word, (last + 1) * argument.itemsize if argument.numel() else 0))
                word = (FIRST_TENSOR_REGION + len(regions) - 1) << REGION_SHIFT | REGION_START + word % 16
            words.append(word)
        entry = getattr(library, f"call_{launch.kernel}")
        self._queue(
            partial(self._run, launch, entry, np.array(words, np.uint64), np.array(regions, np.int64))
        )

    def _check(self, launch, scalars, library):
        signature = getattr(library, f"signature_{launch.kernel}")
        signature.restype = ctypes.c_char_p
        passed = ""
        for argument, scalar in zip(launch.arguments, scalars, strict=True):
            if type(scalar) is not np.uint64:
                passed += LETTERS[type(scalar)]
            else:
                passed += "[A-Z]" if argument is None else f"[V{POINTER_LETTERS.get(argument.dtype, '')}]"
        if not re.fullmatch(passed, signature().decode()):
            raise EmulationError(f"{launch.kernel} takes {signature().decode()}, but was passed {passed}")
        fits = all(
            0 < size <= most for size, most in zip(launch.grid, (2**31 - 1, 65535, 65535), strict=False)
        )
        most_shared = self.card.processor_shared_bytes - 1024
        if not fits or launch.threads not in range(32, 1025, 32) or launch.shared_bytes > most_shared:
            raise EmulationError(f"{launch.kernel} cannot be launched as {launch.grid}, {launch.threads}")

    def _queue(self, work):
        if self._graph is None:
            work()
        else:
            self._graph.append(work)

    def _run(self, launch, entry, words, regions):
        grid = np.array([*launch.grid, 1, 1], np.uint32)
        sizes = (launch.threads, launch.shared_bytes, self._reverse)
        error = self._compiler.machine.launch(
            entry, words.ctypes, regions.ctypes, len(regions), grid.ctypes, *sizes
        )
        if error:
            raise EmulationError(f"{launch.variant}, {launch.kernel}: {error.decode()}")
