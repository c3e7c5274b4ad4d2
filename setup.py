"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# GCC before 11 and binutils before 2.36, as in RHEL 9, know neither AVX-VNNI nor AMX.
RECENT_X86 = """#include <immintrin.h>
__attribute__((target("avxvnni,amx-tile"))) __m256i probe(__m256i x) {
    _tile_release();
    return _mm256_dpbusd_avx_epi32(x, x, x);
}
"""


class BuildKernels(build_ext):
    """Compiles the files side by side, which setuptools does not, without what the compiler cannot."""

    def build_extensions(self) -> None:
        if platform.machine() == "x86_64" and not self._compiles(RECENT_X86):
            self.warn(
                "the compiler or its assembler is too old for the AVX-VNNI and AMX kernels; leaving them out"
            )
            self.compiler.define_macro("HALFBYTE_OLD_TOOLS")
        compile_files = self.compiler.compile

        def compile_each(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
                return list(pool.map(lambda source: compile_files([source], **options)[0], sources))

        self.compiler.compile = compile_each
        super().build_extensions()

    def _compiles(self, code: str) -> bool:
        self.mkpath(self.build_temp)
        source = Path(self.build_temp, "probe.cpp")
        source.write_text(code)
        try:
            self.compiler.compile([str(source)], output_dir=self.build_temp)
        except CompileError:
            return False
        return True


native = Extension(
    "halfbyte.kernels.cpu._native",
    sources=sorted(glob("kernels/cpu/csrc/*.cpp")),
    depends=sorted(glob("kernels/cpu/csrc/**/*.h", recursive=True)),
    language="c++",
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    # Without contraction the compiler cannot fuse a float sum in one tile shape and not in another,
    # which keeps a row's result the same in any batch.
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    optional=not os.environ.get("HALFBYTE_REQUIRE_NATIVE"),
)

# start.sh installs without the kernels, which it builds at the same time.
extensions = [] if os.environ.get("HALFBYTE_SKIP_NATIVE") else [native]

setup(
    ext_modules=extensions,
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
