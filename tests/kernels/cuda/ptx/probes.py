"""A small kernel around each wrapper of csrc/ptx.cuh, and its inputs. A new wrapper needs an entry in PROBES.

A block is one warp. Each lane reads its own input words with `IN(type, word)`, or `U(word)` and `F(word)` for
unsigned and float, and writes its own output words with `OUT(word, value)`. `ROW(i)` is the address of 16
bytes of shared memory. A probe has no branch, and its loops must unroll.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

BLOCKS, WORDS, SHARED_BYTES = 128, 16, 2048  # WORDS of input for each lane, and as many of output
SHAPE = (BLOCKS, 32, WORDS)

MACROS = f"""
#define IN(type, word) load<type>(in + (blockIdx.x * 32 + lane) * {WORDS} + word)
#define OUT(word, value) store(out + (blockIdx.x * 32 + lane) * {WORDS} + word, value)
#define U(word) IN(unsigned, word)
#define F(word) IN(float, word)
#define ROW(i) (shared_memory() + 16 * (i))
#define OUT4(word, values) for (int i = 0; i < 4; ++i) OUT(word + i, values[i])
"""

# Zero, the ends of the subnormals and of the normals, 1 and its neighbours, 1024, infinity and a NaN.
HALF_EDGES = [0, 1, 0x03FF, 0x0400, 0x7BFF, 0x3BFF, 0x3C00, 0x3C01, 0x6400, 0x7C00, 0x7E00]
# The same for float32, then where float16 underflows and overflows.
FLOAT_EDGES = [0, 1e-45, 1.2e-38, 3.4e38, np.inf, np.nan, 2**-25, 2**-24, 2**-14, 65504, 65519.996, 65520]


def mixed(rng, usual, rare, share):
    return np.where(rng.random(usual.shape) < share, rng.choice(rare, usual.shape), usual)


def bits(rng):
    return mixed(rng, rng.integers(2**32, size=SHAPE, dtype=np.uint32), np.uint32([0, 2**31, 2**32 - 1]), 0.1)


def halves(rng):
    edges = np.uint16([edge | sign for edge in HALF_EDGES for sign in (0, 0x8000)])
    return mixed(rng, bits(rng).view(np.uint16), edges, 0.25).view(np.uint32)


def floats(rng):
    """Mostly on, next to and half way between float16 values, where a wrong rounding shows."""
    exact = halves(rng).view(np.float16)[..., ::2].astype(np.float32).view(np.uint32)
    near = exact + rng.choice(np.uint32([0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF]), SHAPE)
    edges = np.float32([sign * edge for edge in FLOAT_EDGES for sign in (1.0, -1.0)])
    return mixed(rng, mixed(rng, near, bits(rng).ravel(), 0.1), edges.view(np.uint32), 0.1)


def exact_terms(rng):
    """Words 0 to 3 are float32, and the rest pairs. Their products and sums are exact in float32.

    The ISA leaves the order and rounding of mma's sums open, and with these neither matters.
    """
    pairs = (rng.integers(-511, 512, (BLOCKS, 32, 2 * WORDS)) / 16).astype(np.float16)
    words = mixed(rng, pairs, np.float16([np.inf, -np.inf, np.nan]), 0.001).view(np.uint32)
    words[..., :4] = (rng.integers(-(2**22), 2**22, (BLOCKS, 32, 4)) / 256).astype(np.float32).view(np.uint32)
    return words


@dataclass(frozen=True)
class Probe:
    body: str
    inputs: Callable = bits
    outputs: type = np.uint32  # bits must be equal, but in a float type any NaN equals any other
    oldest: int = 75  # compute capability
    emits: str = ""  # an opcode that matters although no result shows it


def moved(kind):
    """Through shared memory, to another lane."""
    return Probe(f"""
        store(ROW(lane), IN({kind}, 4));
        __syncthreads();
        OUT(8, load<{kind}>(ROW(lane ^ 5)));""")


def matrices(wrapper):
    """Lanes address the rows in any order."""
    return Probe(f"""
        store(ROW(lane), IN(uint4, 0));
        __syncthreads();
        unsigned pairs[4];
        {wrapper}(pairs, ROW(U(4) % 32));
        OUT4(0, pairs);""")


def copies(pending):
    """Groups of two copies, one, none, and a copy in no group: which of them does the wait make sure of?"""
    body = f"""
        const int* from = in + (blockIdx.x * 32 + lane) * {WORDS};
        copy_async(ROW(lane), from);
        copy_async(ROW(lane + 32), from + 4);
        commit_copies();
        copy_async(ROW(lane + 64), from + 8);
        commit_copies();
        commit_copies();
        copy_async(ROW(lane + 96), from + 12);
        wait_for_copies<{pending}>();
        for (int i = 0; i < 4; ++i) OUT(4 * i, load<uint4>(ROW(lane + 32 * i)));
        commit_copies();
        wait_for_copies<0>();"""
    return Probe(body, oldest=80)


PROBES = {
    "move_half": moved("unsigned short"),
    "move_float": moved("float"),
    "move_uint2": moved("uint2"),
    "move_float4": moved("float4"),
    "load_from_l2": Probe(
        f"OUT(0, load_from_l2((const float*)in + (blockIdx.x * 32 + lane) * {WORDS} + 4));",
        emits="ld.global.cg",
    ),
    "atomic_increment": Probe(f"""
        const int first = blockIdx.x * 32 * {WORDS}, ticket = atomic_increment(in + first);
        __threadfence();
        __syncthreads();
        store(out + first + (ticket & 31), ticket);  // by ticket, since lanes draw in any order"""),
    "take_place": Probe(f"""
        const int first = blockIdx.x * 32 * {WORDS}, place = take_place(in + first);
        store(out + first + (place & 31), place);"""),
    "shuffle_xor": Probe("OUT(0, shuffle_xor(F(0), blockIdx.x & 31)); OUT(1, shuffle_xor(F(1), U(2) & 31));"),
    "and_or": Probe("OUT(0, and_or(U(0), U(1), U(2))); OUT(1, and_or(U(0), 0x000F000F, 0x64006400));"),
    "pick_bytes": Probe(
        "OUT(0, pick_bytes(U(0), U(1), U(2))); OUT(1, pick_bytes(U(0), 0x64006400, 0x5150));"
    ),
    "permute_bytes": Probe("OUT(0, permute_bytes(U(0), U(1), U(2)));"),
    "pair_repeat": Probe("OUT(0, pair_repeat(U(0), false)); OUT(1, pair_repeat(U(0), true));"),
    "pair_subtract": Probe("OUT(0, pair_subtract(U(0), U(1)));", halves, np.float16),
    "pair_multiply": Probe("OUT(0, pair_multiply(U(0), U(1)));", halves, np.float16),
    "pair_fma": Probe("OUT(0, pair_fma(U(4), U(5), U(6)));", exact_terms, np.float16),
    "pair_fma_rounds_once": Probe(  # 1.5 times a float16 is often a tie, which the smallest addend must break
        "OUT(0, pair_fma(U(0), U(1), U(2))); OUT(1, pair_fma(U(0), 0x3E003E00, 0x80010001));",
        halves,
        np.float16,
    ),
    "half_to_float": Probe("OUT(0, half_to_float(IN(unsigned short, 0)));", halves, np.float32),
    "pair_to_floats": Probe("OUT(0, pair_to_floats(U(0)));", halves, np.float32),
    "float_to_half": Probe("OUT(0, float_to_half(F(0)));", floats, np.float16),
    "floats_to_pair": Probe("OUT(0, floats_to_pair(F(0), F(1)));", floats, np.float16),
    "load_matrices": matrices("load_matrices"),
    "load_matrices_transposed": matrices("load_matrices_transposed"),
    "mma_k8": Probe(
        "float c[4] = {F(0), F(1), F(2), F(3)}; mma_k8(c, U(4), U(5), U(6)); OUT4(0, c);",
        exact_terms,
        np.float32,
    ),
    "mma": Probe(
        "float c[4] = {F(0), F(1), F(2), F(3)}; mma(c, {U(4), U(5), U(6), U(7)}, U(8), U(9)); OUT4(0, c);",
        exact_terms,
        np.float32,
        oldest=80,
    ),
    **{f"copies_{pending}": copies(pending) for pending in range(4)},
}


def kernels(names):
    """The text that follows the header, on a card and in the emulator alike."""
    return MACROS + "".join(
        f'extern "C" __global__ void probe_{name}(int* in, int* out) {{\n'
        f"    const unsigned lane = threadIdx.x;\n    {PROBES[name].body}\n}}\n"
        for name in names
    )
