"""The wrappers of csrc/ptx.cuh, compiled by NVRTC and interpreted, do what the emulator's versions do."""

import re
from functools import cache

import numpy as np
import pytest
import torch

from halfbyte.kernels.cuda.gpu import Launch, load_cupy
from halfbyte.kernels.cuda.variants import COMPILER_OPTIONS, Variant
from tests.kernels.cuda.emulator import Compiler, EmulatedGpu
from tests.kernels.cuda.ptx.interpreter import PtxError, run, statements
from tests.kernels.cuda.ptx.probes import BLOCKS, PROBES, SHARED_BYTES, kernels
from tests.kernels.cuda.test_compilation import BLOCK_SHARED_KB, CUPY_OPTIONS, require_compiler_for

pytestmark = pytest.mark.slow

VARIANT = Variant("ptx.cuh")
HEADER = VARIANT.source()
CAPABILITIES = tuple(BLOCK_SHARED_KB)
INNER = {"shared_address"}  # called only by other wrappers, so the emulator has none

CASES = [
    (name, capability)
    for name, probe in PROBES.items()
    for capability in CAPABILITIES
    if capability >= probe.oldest
]


@cache
def compile_probes(header, capability, only=None):
    """The PTX of one probe, or of all that this card has. NVRTC also assembles it, so it is valid there."""
    require_compiler_for(capability)
    names = [only] if only else [name for name, probe in PROBES.items() if capability >= probe.oldest]
    nvrtc = load_cupy().cuda.nvrtc
    program = nvrtc.createProgram(header + kernels(names), VARIANT.file, [], [])
    try:
        nvrtc.compileProgram(
            program, [*COMPILER_OPTIONS, *CUPY_OPTIONS, f"-arch=sm_{capability}", "-lineinfo"]
        )
        return nvrtc.getPTX(program).decode()
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


def arrays_for(name):
    with np.errstate(invalid="ignore"):  # signalling NaNs
        inputs = PROBES[name].inputs(np.random.default_rng(0))
    return [inputs, np.zeros_like(inputs)]


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    """What a probe leaves in memory, in the emulator."""
    compiler = Compiler(tmp_path_factory.mktemp("probes"))
    gpu = EmulatedGpu(compiler, edit_source=lambda header: header + kernels(PROBES))

    def launch(name):
        tensors = [torch.from_numpy(array.view(np.int32)).clone() for array in arrays_for(name)]
        gpu.launch(Launch(VARIANT, f"probe_{name}", (BLOCKS,), 32, SHARED_BYTES, tensors))
        return torch.stack(tensors).numpy()

    return cache(launch)


def check(ptx, name, expected):
    probe, kernel = PROBES[name], f"probe_{name}"
    actual = run(ptx, kernel, BLOCKS, SHARED_BYTES, arrays_for(name)).view(probe.outputs)
    expected, bits = expected.view(probe.outputs), f"u{actual.itemsize}"
    assert expected[1].view(bits).any(), "the probe has no output"
    wrong = (actual.view(bits) != expected.view(bits)) & ~(np.isnan(actual) & np.isnan(expected))
    assert not wrong.any(), (
        f"results differ, first at [array, block, lane, element] {np.argwhere(wrong)[0]}: "
        f"{actual[wrong][0]} from the PTX, and {expected[wrong][0]} from the emulator"
    )
    assert any(opcode.startswith(probe.emits) for opcode, _ in statements(ptx, kernel)), f"no {probe.emits}"


def without_a_probe(header, capabilities):
    """The functions that no probe calls, and the lines of `asm` that no probe reaches on any card."""
    code, probes = (re.sub(r"//.*", "", text) for text in (header, kernels(PROBES)))
    functions = re.findall(r"^(?!#).*?(?:DEVICE|__device__)\s[^(]*?(\w+)\(", code, re.MULTILINE)
    ptx = "".join(compile_probes(header, capability) for capability in capabilities)
    reached = set(map(int, re.findall(r"\.loc\s+1 (\d+)", ptx)))
    return [name for name in functions if name not in INNER and not re.search(rf"\b{name}[(<]", probes)] + [
        line.strip()
        for number, line in enumerate(code.splitlines(), 1)
        if re.search(r"\b(__)?asm(__)?\b", line) and number not in reached
    ]


def edited(old, new):
    assert old in HEADER
    return HEADER.replace(old, new)


@pytest.mark.parametrize(("name", "capability"), CASES)
def test_the_ptx_matches_the_emulator(emulated, name, capability):
    check(compile_probes(HEADER, capability), name, emulated(name))


def test_every_wrapper_has_a_probe():
    assert without_a_probe(HEADER, CAPABILITIES) == []


def test_a_new_wrapper_overload_or_branch_needs_a_probe():
    wrapper = "DEVICE int count_bits(int x) { return __popc(x); }"
    overload = 'DEVICE void and_or(int& x) { asm("not.b32 %0, %0;" : "+r"(x)); }'
    branch = 'asm volatile("membar.gl;");'
    header = edited(
        "void commit_copies() {", f"void commit_copies() {{\n#if __CUDA_ARCH__ == 870\n{branch}\n#endif\n"
    )
    assert without_a_probe(f"{header}{wrapper}\n{overload}\n", [80]) == ["count_bits", branch, overload]


DIFFER, UNKNOWN = "results differ", "unknown instruction"
FAULTS = [  # probe, text of the header, its replacement, the error
    ("move_float", "<char*>(dynamic_shared)", "<char*>(dynamic_shared) + 2", "misaligned"),
    ("load_from_l2", "__ldcg(", "*(", "no ld.global.cg"),
    ("atomic_increment", "atomicAdd(counter, 1)", "(*counter)++", DIFFER),
    ("atomic_increment", "atomicAdd(counter, 1)", "atomicAdd(counter, 1) + 1", DIFFER),
    ("shuffle_xor", "value, lanes)", "value, lanes, 16)", DIFFER),
    ("shuffle_xor", "sync(0xFFFFFFFF", "sync(0xFFFF", "member mask"),
    ("and_or", "0xEA;", "0xE8;", DIFFER),
    ("and_or", '"r"(mask), "r"(bits)', '"r"(bits), "r"(mask)', DIFFER),
    ("pick_bytes", "__byte_perm(low, high", "__byte_perm(high, low", DIFFER),
    ("permute_bytes", "prmt.b32 %0, %1, %2, %3", "prmt.b32 %0, %2, %1, %3", DIFFER),
    ("pair_repeat", "mov.b32 %1, {high, high}", "mov.b32 %1, {high, low}", DIFFER),
    ("pair_subtract", "sub.rn.f16x2 %0, %1, %2", "sub.rn.f16x2 %0, %2, %1", DIFFER),
    ("pair_multiply", "mul.rn.f16x2", "mul.rn.ftz.f16x2", UNKNOWN),
    ("pair_fma", "f16x2 %0, %1, %2, %3", "f16x2 %0, %1, %3, %2", DIFFER),
    ("half_to_float", '"h"(half)', '"h"((unsigned short)(half & 0x7FFF))', DIFFER),
    ("float_to_half", "cvt.rn.f16.f32 %0", "cvt.rz.f16.f32 %0", UNKNOWN),
    ("pair_to_floats", "mov.b32 {low, high}", "mov.b32 {high, low}", DIFFER),
    ("floats_to_pair", '"f"(low), "f"(high)', '"f"(high), "f"(low)', DIFFER),
    ("load_matrices", '"=r"(pairs[1]), "=r"(pairs[2])', '"=r"(pairs[2]), "=r"(pairs[1])', DIFFER),
    ("load_matrices", "__cvta_generic_to_shared(pointer)", "__cvta_generic_to_shared(pointer) + 16", DIFFER),
    ("load_matrices", "__cvta_generic_to_shared(pointer)", "(unsigned long long)pointer", UNKNOWN),
    ("load_matrices_transposed", "x4.trans.", "x4.", DIFFER),
    ("mma_k8", '"r"(a0), "r"(a1)', '"r"(a1), "r"(a0)', DIFFER),
    ("mma", "{%4, %5, %6, %7}", "{%4, %6, %5, %7}", DIFFER),
    ("mma", '"+f"(c[3])', '"=f"(c[3])', "read before it is written"),
    ("mma", "k16.row.col.f32.f16.f16", "k16.row.col.f32.bf16.bf16", UNKNOWN),
    ("copies_0", "[%1], 16;", "[%1 + 16], 16;", DIFFER),
    ("copies_0", '"cp.async.commit_group;"', '""', DIFFER),
    ("copies_1", '"n"(PENDING)', '"n"(PENDING + 1)', DIFFER),
    ("copies_2", '"n"(PENDING)', '"n"(0)', DIFFER),
]


@pytest.mark.parametrize(("name", "old", "new", "message"), FAULTS)
def test_a_fault_in_the_header_is_caught(emulated, name, old, new, message):
    ptx, expected = compile_probes(edited(old, new), 80, only=name), emulated(name)
    with pytest.raises((AssertionError, PtxError), match=message):
        check(ptx, name, expected)


def test_asm_that_touches_memory_says_so():
    """A compiler may move or drop it otherwise, but need not, so no probe can be sure to show that."""
    found = re.findall(r"\basm\b.*?\);", HEADER, re.DOTALL)
    touching = [text for text in found if re.search(r"\[%\d|cp\.async", text)]
    assert touching
    for text in touching:
        assert text.startswith("asm volatile") and '"memory"' in text, text
