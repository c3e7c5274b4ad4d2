"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildInParallel(build_ext):
    """setuptools compiles an extension's files one by one, and each instruction set's is slow to compile."""

    def build_extensions(self) -> None:
        compile_files = self.compiler.compile

        def compile_each(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
                return list(pool.map(lambda source: compile_files([source], **options)[0], sources))

        self.compiler.compile = compile_each
        super().build_extensions()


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
    cmdclass={"build_ext": BuildInParallel},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
