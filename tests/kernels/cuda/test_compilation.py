"""NVRTC needs no GPU, so every variant is compiled to machine code for every card."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from halfbyte.kernels.cuda.gpu import DEFAULT_SHARED_BYTES, load_cupy
from halfbyte.kernels.cuda.variants import (
    BITS,
    COMPILER_OPTIONS,
    EXPERT_ROWS,
    decode_kernel,
    expert_kernel,
    fused_kernel,
    fused_rows,
    prompt_kernel,
    table_kernel,
    variants_for,
    zero_point_stage_bytes,
)

pytestmark = pytest.mark.slow

CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")  # which RawKernel adds
BLOCK_SHARED_KB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # from the CUDA programming guide


def require_compiler_for(capability):
    """The NVRTC that comes with torch's build for CUDA 12.6 is older than sm_120."""
    nvrtc = load_cupy().cuda.nvrtc
    # This also loads the library, before two threads both try to.
    if capability not in nvrtc.getSupportedArchs() and not os.environ.get("CI"):
        pytest.skip(f"NVRTC {nvrtc.getVersion()} does not know sm_{capability}")


def compile_variant(capability, variant):
    """The compiler's log and the machine code."""
    nvrtc = load_cupy().cuda.nvrtc
    program = nvrtc.createProgram(variant.source(), variant.file, [], [])
    try:
        options = [*COMPILER_OPTIONS, *CUPY_OPTIONS, f"-arch=sm_{capability}", "--ptxas-options=-v"]
        nvrtc.compileProgram(program, options)
        return nvrtc.getProgramLog(program), nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError:
        pytest.fail(f"{variant}: {nvrtc.getProgramLog(program)}")
    finally:
        nvrtc.destroyProgram(program)


@pytest.mark.parametrize("capability", BLOCK_SHARED_KB)
def test_every_variant_compiles_with_no_warning_and_no_spill(capability):
    variants = variants_for(capability)
    require_compiler_for(capability)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(partial(compile_variant, capability), variants))
    for variant, (log, cubin) in zip(variants, results, strict=True):
        assert cubin.startswith(b"\x7fELF")
        assert "warning" not in log, log
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, f"{variant}: {log}"


@pytest.mark.parametrize(("capability", "kilobytes"), BLOCK_SHARED_KB.items())
def test_every_kernel_fits_the_cards_shared_memory(capability, kilobytes):
    kernels = [fused_kernel(bits, rows) for bits in BITS for rows in fused_rows(capability)]
    for rows in fused_rows(capability):  # from 4 bits and no scales to 8 bits and the most
        tables = [table_kernel(size, rows) for size in range(8192, 16384 + 6144 + 1, 128)]
        assert all(one.shared_bytes <= (one.most_shared_bytes or DEFAULT_SHARED_BYTES) for one in tables)
        assert tables[0].most_shared_bytes <= kilobytes * 1024
    for rows in EXPERT_ROWS:
        kernels += [expert_kernel(bits, zero_point_stage_bytes(bits), rows, capability) for bits in BITS]
        kernels.append(expert_kernel(16, 32768, rows, capability))
        tables = [expert_kernel(None, size, rows, capability) for size in range(8192, 16384 + 6144 + 1, 128)]
        assert all(one.shared_bytes <= (one.most_shared_bytes or DEFAULT_SHARED_BYTES) for one in tables)
        assert tables[0].most_shared_bytes <= kilobytes * 1024
    for width in range(8, 513, 8):
        kernels.append(prompt_kernel(width, capability))
        # Its size varies between launches, and a kernel asks for more than the default only at its first.
        assert decode_kernel(width, grouped=True).shared_bytes <= DEFAULT_SHARED_BYTES
    assert max(kernel.shared_bytes for kernel in kernels) <= kilobytes * 1024
