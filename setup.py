"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import os
from glob import glob

from setuptools import Extension, setup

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

setup(ext_modules=extensions, options={"bdist_wheel": {"py_limited_api": "cp311"}})
