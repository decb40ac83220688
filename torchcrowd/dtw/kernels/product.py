"""A matrix product for the numba kernels, held in vector registers.

On tiles small enough to stay in cache, BLAS runs at 40% to 85% of this speed, depending on its
build, and starts threads of its own. Here frames are packed once for all the queries, and LLVM fits
the vectors to the CPU at hand. All arrays must be C-contiguous.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic

from torchcrowd.dtw.kernels import inner

# A panel of sums is PANEL_ROWS rows by one strip of columns, and fills three quarters of the
# registers.
PANEL_ROWS, VECTOR_BYTES = 6, 64
SQUARE = 8  # so many values of so many frames are transposed at once
CPU_FEATURES = config.CPU_FEATURES or codegen.get_host_cpu_features()
STRIP_BYTES = VECTOR_BYTES * (4 if "+avx512f" in CPU_FEATURES else 1)
# Three rounds of these transpose a square. Each is one instruction, even without AVX-512.
HALVES = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
ALTERNATE = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]
FUSED = ["contract"]  # a product and a sum become one instruction


@inner
def pack(frames: np.ndarray, strips: np.ndarray) -> None:
    """Lay frames [columns, dims] out as `strips` [strips, dims, lanes].

    Spare lanes hold other frames, or what they held.
    """
    _, dims, lanes = strips.shape
    for first in range(0, len(frames), SQUARE):
        some, strip, lane = frames[first : first + SQUARE], strips[first // lanes], first % lanes
        if dims < SQUARE:
            for (j, k), value in np.ndenumerate(some):
                strip[k, lane + j] = value
            continue
        for low in range(0, dims, SQUARE):
            k = min(low, dims - SQUARE)
            _transpose(some, strip, k, k * lanes + lane)


@inner
def multiply(rows: np.ndarray, strips: np.ndarray, products: np.ndarray) -> None:
    """Fill `products` [rows, strips x lanes] with `rows` [rows, dims] times the packed frames."""
    _, dims, lanes = strips.shape
    for number in range(len(strips)):
        for top in range(0, len(rows), PANEL_ROWS):
            _panel(rows[top:], strips[number], products[top:], dims, number * lanes)


@intrinsic
def _panel(_: Any, rows: Any, strip: Any, products: Any, dims: Any, column: Any) -> tuple:
    """`products[:PANEL_ROWS, column : column + lanes] = rows[:PANEL_ROWS] @ strip`."""
    # LLVM splits a vector as wide as the strip into registers.
    lanes = 8 * STRIP_BYTES // rows.dtype.bitwidth

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list) -> None:
        left, right, out, dims, column = _unpacked(context, builder, signature, arguments)
        zeros = ir.VectorType(left[0].type.pointee, lanes)(None)
        sums = {row: cgutils.alloca_once_value(builder, zeros) for row in left[:PANEL_ROWS]}
        with cgutils.for_range(builder, dims) as loop:
            across = _load(builder, right[0], builder.mul(loop.index, dims.type(lanes)), lanes)
            for row, total in sums.items():
                value = _load(builder, row, loop.index, 1)
                down = _pick(builder, value, value, [0] * lanes)
                product = builder.fmul(down, across, flags=FUSED)
                builder.store(builder.fadd(builder.load(total), product, flags=FUSED), total)
        for total, row in zip(sums.values(), out, strict=False):
            _store(builder, builder.load(total), row, column)

    return types.void(rows, strip, products, dims, column), generate


@intrinsic
def _transpose(_: Any, frames: Any, strip: Any, k: Any, lane: Any) -> tuple:
    """`strip[:SQUARE, lane : lane + SQUARE] = frames[:SQUARE, k : k + SQUARE].T`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list) -> None:
        source, target, k, lane = _unpacked(context, builder, signature, arguments)
        lines = [_load(builder, row, k, SQUARE) for row in source]
        for picks in HALVES, ALTERNATE, ALTERNATE:
            pairs = zip(lines, lines[SQUARE // 2 :], strict=False)
            lines = [_pick(builder, *pair, lanes) for pair in pairs for lanes in picks]
        for line, row in zip(lines, target, strict=True):
            _store(builder, line, row, lane)

    return types.void(frames, strip, k, lane), generate


def _unpacked(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list) -> Iterator:
    """The arguments, with an array as pointers to `SQUARE` rows. Its last stands for any more."""
    for kind, value in zip(signature.args, arguments, strict=True):
        if isinstance(kind, types.Array):
            array = context.make_array(kind)(context, builder, value)
            height, width = cgutils.unpack_tuple(builder, array.shape)
            last = builder.sub(height, height.type(1))
            rows = (
                builder.select(builder.icmp_signed("<", row, last), row, last)
                for row in map(height.type, range(SQUARE))
            )
            value = [builder.gep(array.data, [builder.mul(row, width)]) for row in rows]
        yield value


def _load(builder: ir.IRBuilder, row: Any, column: Any, lanes: int) -> Any:
    pointer = ir.VectorType(row.type.pointee, lanes).as_pointer()
    return builder.load(builder.bitcast(builder.gep(row, [column]), pointer), align=1)


def _store(builder: ir.IRBuilder, vector: Any, row: Any, column: Any) -> None:
    pointer = vector.type.as_pointer()
    builder.store(vector, builder.bitcast(builder.gep(row, [column]), pointer), align=1)


def _pick(builder: ir.IRBuilder, first: Any, second: Any, lanes: list[int]) -> Any:
    """These lanes of the two vectors, end to end."""
    return builder.shuffle_vector(first, second, ir.VectorType(cgutils.int32_t, len(lanes))(lanes))
