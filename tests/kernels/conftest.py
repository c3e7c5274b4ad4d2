import os
import platform
from functools import cache, partial

import pytest
import torch

from halfbyte.kernels.cpu.backend import CpuBackend, load_native
from tests.kernels import native_builds

BUILD = os.environ.get("HALFBYTE_TEST_BUILD")  # set by .ci/kernels
ON_X86 = platform.machine() == "x86_64" and BUILD != "arm"
# The instruction sets that take every test, and the one with a matrix unit beside the one that it extends.
USUAL = ["avx512-vnni", "avx2", "portable"] if ON_X86 else ["neon", "portable"]
TESTED = ["avx512", "avx-vnni"] if BUILD == "emulated" else USUAL
UNIT = ("amx", "avx512-vnni") if ON_X86 else ("i8mm", "neon")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def native_with(tmp_path_factory):
    """Gives a native module that has an instruction set, in emulation if the processor lacks it."""
    supported = load_native().instruction_sets().split()
    wanted = {*TESTED, *(UNIT if BUILD else ())}

    @cache
    def other_build():
        folder, lacking = tmp_path_factory.mktemp("native"), wanted - {*supported}
        if BUILD == "arm":
            return native_builds.for_arm(folder, wanted)
        if BUILD == "sanitized":
            return native_builds.sanitized(folder, wanted, lacking)
        return native_builds.with_emulation(
            folder, lacking | ({*UNIT} if "amx" in lacking else set()), lacking
        )

    def choose(instruction_set):
        if instruction_set in supported and BUILD not in ("arm", "sanitized"):
            return load_native()
        if instruction_set not in wanted or (BUILD != "arm" and "avx2" not in supported):
            pytest.skip(f"this processor lacks {instruction_set}; .ci/kernels can emulate it")
        return other_build()

    return choose


@pytest.fixture(scope="session")
def with_and_without_unit(native_with):
    return [CpuBackend(2, name, native_with(name)) for name in UNIT]


@pytest.fixture(scope="session", params=TESTED)
def make_backend(request, native_with):
    """Makes CPU backends, with each instruction set in turn."""
    return partial(CpuBackend, instruction_set=request.param, native=native_with(request.param))


@pytest.fixture(scope="session")
def backend(make_backend):
    return make_backend(threads=2)
