"""Runs a kernel's PTX on the CPU. It follows NVIDIA's PTX ISA manual, and shares nothing with the emulator.

A block is one warp, and all blocks take each instruction together, so a register is an array of [blocks, 32]
bit patterns. There are no branches. An opcode is known only with the modifiers that a pattern here lists.
"""

import re

import numpy as np

LANE = np.arange(32, dtype=np.uint64)
START = {"global": 1 << 40, "shared": 1024}  # the first address of each state space
UNDEFINED = 0xFF  # each byte that the ISA does not define; the emulator marks them the same way
TYPE = r"[bsuf](16|32|64)"


class PtxError(Exception):
    """An instruction that is not known here, or whose result the ISA leaves undefined."""


def statements(ptx, kernel):
    """Each instruction of a kernel, as its opcode and its operands. A vector operand is a list."""
    body = re.search(rf"\.entry {kernel}\(.*?\)\s*\{{(.*?\bret;)", ptx, re.DOTALL)[1]
    for statement in re.sub(r"//.*|\.loc\s.*|\.reg\s[^;]*;", "", body).split(";"):
        if statement := statement.lstrip("{} \t\n"):
            opcode, *rest = statement.split(maxsplit=1)
            operands = re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", "".join(rest), re.DOTALL)
            yield opcode, [re.findall(r"[^{},\s]+", text) if text[0] == "{" else text for text in operands]


def signed(bits):
    return bits.astype(np.uint32).view(np.int32).astype(np.int64)


def to_float(bits, width):
    """As float64, which holds enough of any result here that rounding it gives the ISA's single rounding."""
    return bits.astype(f"u{width // 8}").view(f"f{width // 8}").astype(np.float64)


def to_bits(values, width):
    """Rounds to the nearest, ties to even, and keeps subnormals: `.rn` without `.ftz`."""
    return values.astype(f"f{width // 8}").view(f"u{width // 8}").astype(np.uint64)


def f16x2(operation):
    def apply(*pairs):
        low, high = (operation(*(to_float(pair >> shift, 16) for pair in pairs)) for shift in (0, 16))
        return to_bits(low, 16) | to_bits(high, 16) << 16

    return apply


def bfi(a, b, start, length):
    field = ((1 << (length & 0xFF)) - 1) << (start & 0xFF)
    return b & ~field | a << (start & 0xFF) & field


def lop3(a, b, c, table):
    return sum((table >> 4 * (a >> i & 1) + 2 * (b >> i & 1) + (c >> i & 1) & 1) << i for i in range(32))


def prmt(a, b, c):
    result = 0
    for i in range(4):
        control = c >> 4 * i & 0xF
        byte = (b << 32 | a) >> 8 * (control & 7) & 0xFF
        result |= np.where(control & 8, (byte >> 7) * 0xFF, byte) << 8 * i
    return result


def shfl_bfly(a, b, c, members):
    if (members & 0xFFFFFFFF != 0xFFFFFFFF).any():
        raise PtxError("a lane shuffles outside its member mask")
    segment = c >> 8 & 31
    last, source = LANE & segment | c & 31 & ~segment, LANE ^ b & 31
    return np.take_along_axis(a, np.where(source <= last, source, LANE).astype(int), axis=1)


# Opcode: its result from its sources. The pattern's group is the result's width.
ARITHMETIC = {
    r"add\.s(32|64)": np.add,
    r"and\.b(16|32|64)": np.bitwise_and,
    r"or\.b(16|32|64)": np.bitwise_or,
    r"xor\.b(16|32|64)": np.bitwise_xor,
    r"shl\.b(16|32|64)": np.left_shift,
    r"mul\.wide\.u32()": lambda a, b: (a & 0xFFFFFFFF) * (b & 0xFFFFFFFF),
    r"mul\.wide\.s32()": lambda a, b: signed(a) * signed(b),
    r"bfi\.b(32)": bfi,
    r"lop3\.b(32)": lop3,
    r"prmt\.b(32)": prmt,
    r"shfl\.sync\.bfly\.b(32)": shfl_bfly,
    r"cvta\.to\.global\.u(64)": lambda a: a,  # a generic address of global memory is its global address
    r"cvt\.u(64)\.u32": lambda a: a & 0xFFFFFFFF,
    r"cvt\.s(64)\.s32": signed,
    r"cvt\.f(32)\.f16": lambda a: to_bits(to_float(a, 16), 32),
    r"cvt\.rn\.f(16)\.f32": lambda a: to_bits(to_float(a, 32), 16),
    r"sub\.rn\.f16x2()": f16x2(np.subtract),
    r"mul\.rn\.f16x2()": f16x2(np.multiply),
    r"fma\.rn\.f16x2()": f16x2(lambda a, b, c: a * b + c),
}

# Opcode: the method of Warps that runs it, which takes the pattern's groups and then the operands.
METHODS = {
    rf"mov\.{TYPE}": "mov",
    r"ld\.param\.[bu]64": "ld_param",
    rf"ld\.(global|shared)(?:\.cg)?(?:\.v[24])?\.{TYPE}": "ld",
    rf"st\.(global|shared)(?:\.v[24])?\.{TYPE}": "st",
    r"atom(?:\.relaxed\.gpu)?\.global\.add\.u32": "atom_add",
    r"cp\.async\.cg\.shared\.global": "cp_async",
    r"cp\.async\.commit_group": "commit_group",
    r"cp\.async\.wait_group": "wait_group",
    r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared\.b16": "ldmatrix",
    r"mma\.sync\.aligned\.m16n8k(8|16)\.row\.col\.f32\.f16\.f16\.f32": "mma",
    r"bar\.sync|membar\.gl|fence\.sc\.gpu|ret": "in_step",
}


def run(ptx, kernel, blocks, shared_bytes, arrays):
    """Launches `kernel` with a pointer to a copy of each array, and gives those copies as it leaves them."""
    warps = Warps(blocks, shared_bytes, np.stack(arrays))
    for i in range(len(arrays)):
        warps.write(f"{kernel}_param_{i}", np.uint64(START["global"] + i * arrays[0].nbytes))
    with np.errstate(all="ignore"):
        for opcode, operands in statements(ptx, kernel):
            warps.execute(opcode, operands)
    return warps.arrays


class Warps:
    def __init__(self, blocks, shared_bytes, arrays):
        self.arrays, self.shape = arrays, (blocks, 32)
        self.memory = {
            "global": arrays.reshape(-1).view(np.uint8),
            "shared": np.full(blocks * shared_bytes, UNDEFINED, np.uint8),
        }
        self.sizes = {"global": arrays.nbytes, "shared": shared_bytes}
        self.groups, self.uncommitted = [], []  # of async copies
        self.registers = {}
        self.write("%tid.x", LANE)
        self.write("%ctaid.x", np.arange(blocks)[:, None])
        self.write("dynamic_shared", np.uint64(START["shared"]))

    def execute(self, opcode, operands):
        for pattern, function in ARITHMETIC.items():
            if match := re.fullmatch(pattern, opcode):
                target = operands[0].split("|")[0]  # a shuffle's predicate stays unwritten
                return self.write(target, function(*map(self.read, operands[1:])), int(match[1] or 64))
        for pattern, method in METHODS.items():
            if match := re.fullmatch(pattern, opcode):
                return getattr(self, method)(*match.groups(), *operands)
        raise PtxError(f"unknown instruction {opcode}")

    def read(self, operand):
        if re.fullmatch(r"-?(0x[0-9A-Fa-f]+|0|[1-9]\d*)U?", operand):
            return np.full(self.shape, int(operand.rstrip("U"), 0) % 2**64, np.uint64)
        if operand not in self.registers:
            raise PtxError(f"{operand} is read before it is written")
        return self.registers[operand]

    def write(self, register, bits, width=64):
        self.registers[register] = np.broadcast_to(bits.astype(np.uint64) & 2**width - 1, self.shape)

    def reach(self, space, address, size):
        """The places in `self.memory[space]` of each lane's bytes, as [blocks, 32, size]."""
        offset = sum(self.read(term) for term in re.findall(r"[^][+\s]+", address)).astype(int) - START[space]
        if ((offset < 0) | (offset + size > self.sizes[space]) | (offset % size != 0)).any():
            raise PtxError(f"{address} is misaligned, or outside {space} memory")
        if space == "shared":
            offset += self.read("%ctaid.x").astype(int) * self.sizes[space]
        return offset[..., None] + np.arange(size)

    def in_step(self, *operands):
        """A barrier, a fence or the end: every lane is there already, and every write is seen."""

    def mov(self, width, d, a):
        """A vector is packed or unpacked with its first element in the low bits."""
        targets, sources, width = np.atleast_1d(d), np.atleast_1d(a), int(width)
        packed = sum(self.read(source) << i * width // len(sources) for i, source in enumerate(sources))
        for i, target in enumerate(targets):
            self.write(target, packed >> i * width // len(targets), width // len(targets))

    def ld_param(self, d, address):
        self.write(d, self.read(address.strip("[]")))

    def ld(self, space, width, d, address):
        targets, size = np.atleast_1d(d), int(width) // 8
        values = self.memory[space][self.reach(space, address, size * len(targets))].view(f"<u{size}")
        for i, target in enumerate(targets):
            self.write(target, values[..., i])

    def st(self, space, width, address, a):
        values = np.stack([self.read(source) for source in np.atleast_1d(a)], axis=-1)
        data = values.astype(f"<u{int(width) // 8}").view(np.uint8)
        self.memory[space][self.reach(space, address, data.shape[-1])] = data

    def atom_add(self, d, address, b):
        words, places = self.memory["global"].view("<u4"), self.reach("global", address, 4)[..., 0] // 4
        old, addends = np.empty(self.shape, np.uint64), self.read(b).astype(np.uint32)
        for thread in np.ndindex(self.shape):
            old[thread] = words[places[thread]]
            words[places[thread]] += addends[thread]
        self.write(d, old)

    def cp_async(self, to, source, size):
        """Its bytes are undefined until a wait makes sure of them."""
        places = self.reach("shared", to, int(size))
        self.memory["shared"][places] = UNDEFINED
        self.uncommitted.append((places, self.memory["global"][self.reach("global", source, int(size))]))

    def commit_group(self):
        self.groups.append(self.uncommitted)
        self.uncommitted = []

    def wait_group(self, pending):
        while len(self.groups) > int(pending):
            for places, data in self.groups.pop(0):
                self.memory["shared"][places] = data

    def ldmatrix(self, count, transposed, d, address):
        """Each eight lanes address a matrix's rows, and each four lanes receive a row, or a column."""
        matrices = self.memory["shared"][self.reach("shared", address, 16)].view("<u2").reshape(-1, 4, 8, 8)
        if transposed:
            matrices = matrices.swapaxes(2, 3).copy()
        for i in range(int(count)):
            self.write(d[i], matrices[:, i].reshape(-1, 64).view("<u4"))

    def mma(self, depth, d, a, b, c):
        """The layouts are those of "Matrix Fragments for mma.m16n8k8" and of the same for m16n8k16."""
        blocks, group, column = self.shape[0], np.arange(32) >> 2, np.arange(32) % 4 * 2
        left, right = np.full((blocks, 16, int(depth)), np.nan), np.full((blocks, int(depth), 8), np.nan)
        for i, element in enumerate(self.halves(a)):
            left[:, group + 8 * (i in (2, 3, 6, 7)), column + (i & 1) + 8 * (i >= 4)] = element
        for i, element in enumerate(self.halves(b)):
            right[:, column + (i & 1) + 8 * (i >= 2), group] = element
        product = (left[..., None] * right[:, None]).sum(axis=2)
        addends = [to_float(self.read(register), 32) for register in c]
        for i, target in enumerate(d):
            self.write(target, to_bits(product[:, group + 8 * (i >= 2), column + (i & 1)] + addends[i], 32))

    def halves(self, registers):
        return [to_float(self.read(register) >> shift, 16) for register in registers for shift in (0, 16)]
