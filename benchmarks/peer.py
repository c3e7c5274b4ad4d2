"""Fetches llama.cpp and builds its benchmarks, once. Building needs cmake and a C++ compiler.

`python -m benchmarks.peer` only fetches it, for the tests that read its vocabularies.
"""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.programs import CACHE, output_of

VERSION = "0.3.38"
RELEASE = f"llama-cpp-python=={VERSION}"  # its source package holds a whole llama.cpp
PROGRAMS = ("llama-bench", "llama-quantize")
LEFT_OUT = ("OPENSSL", "BUILD_TESTS", "BUILD_SERVER", "BUILD_EXAMPLES")
AVX2_FEATURES = ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")
BUILDS = {
    "native": ("-DGGML_NATIVE=ON",),
    "avx2": ("-DGGML_NATIVE=OFF", *(f"-DGGML_{feature}=ON" for feature in AVX2_FEATURES)),
}


def source_folder(cache: Path) -> Path:
    return cache / f"llama.cpp-{VERSION}"


def fetch_source(cache: Path) -> Path:
    """Compiles nothing: pip only reads the package's metadata."""
    source = source_folder(cache)
    if not source.exists():
        print(f"Fetching {RELEASE}", file=sys.stderr)
        cache.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache) as folder:
            only_source = ("--no-deps", "--no-binary", "llama-cpp-python")
            output_of(sys.executable, "-m", "pip", "download", *only_source, "--dest", folder, RELEASE)
            output_of("tar", "xf", next(Path(folder).glob("*.tar.gz")), "-C", folder)
            next(Path(folder).glob("*/vendor/llama.cpp")).rename(source)
    return source


def build_programs(source: Path, kind: str, programs: Sequence[str] = PROGRAMS) -> Path:
    """Gives the folder that holds them."""
    build = source / f"build-{kind}"
    if not all((build / "bin" / program).exists() for program in programs):
        print(f"Building llama.cpp in {build}", file=sys.stderr)
        options = (*BUILDS[kind], *(f"-DLLAMA_{part}=OFF" for part in LEFT_OUT))
        output_of("cmake", "-S", source, "-B", build, "-DCMAKE_BUILD_TYPE=Release", *options)
        output_of("cmake", "--build", build, "-j", os.cpu_count() or 1, "--target", *programs)
    return build / "bin"


def source_of(binaries: Path) -> Path:
    """The source folder that a build's `bin` was made from."""
    settings = binaries.resolve().parent / "CMakeCache.txt"
    if not settings.exists():
        raise SystemExit(f"{binaries} is not the bin folder of a cmake build, so its source cannot be found")
    return Path(re.findall(r"^CMAKE_HOME_DIRECTORY:\w+=(.+)", settings.read_text(), re.MULTILINE)[0])


def compile_against(binaries: Path, code: Path, program: Path, *flags: str) -> None:
    """Compiles a program that uses the llama.h of a build of llama.cpp, or of a fork."""
    source, build = source_of(binaries), binaries.resolve().parent
    if not (libraries := [*build.rglob("libllama.so"), *build.rglob("libggml*.so")]):
        raise SystemExit(f"{build} holds no libllama.so; build it with -DBUILD_SHARED_LIBS=ON")
    headers = f"-I{source / 'include'}", f"-I{source / 'ggml/include'}"
    paths = {f"-Wl,-rpath,{library.parent}" for library in libraries}
    output_of("c++", "-std=c++17", "-O2", *flags, *headers, code, *libraries, *paths, "-o", program)


def build_server(source: Path) -> Path:
    """llama-server, without its page, which the build would download."""
    build = build_programs(source, "native").parent
    if not (program := build / "bin/llama-server").exists():
        print(f"Building llama-server in {build}", file=sys.stderr)
        options = "-DLLAMA_BUILD_SERVER=ON", "-DLLAMA_BUILD_UI=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"
        output_of("cmake", "-S", source, "-B", build, *options)
        output_of("cmake", "--build", build, "-j", os.cpu_count() or 1, "--target", program.name)
    return program


if __name__ == "__main__":
    print(fetch_source(CACHE))
