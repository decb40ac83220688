"""A matrix product for the numba kernels, held in vector registers.

On tiles small enough to stay in cache, BLAS runs at 40% to 85% of this speed, depending on its
build, and starts threads of its own. Here frames are packed once for all the queries, and LLVM fits
the vectors to the CPU at hand.
"""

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
PACKED_DIMS = 64
CPU_FEATURES = config.CPU_FEATURES or codegen.get_host_cpu_features()
STRIP_BYTES = VECTOR_BYTES * (4 if "+avx512f" in CPU_FEATURES else 1)
FUSED = ["contract"]  # a product and a sum become one instruction


@inner
def pack(frames: np.ndarray, strips: np.ndarray) -> None:
    """Lay frames [columns, dims] out as `strips` [strips, dims, lanes].

    Spare lanes keep what they held.
    """
    lanes = strips.shape[2]
    for first in range(0, len(frames), lanes):
        group, strip = frames[first : first + lanes], strips[first // lanes]
        # A few dims at a time, so that wide frames are read and written within the nearest cache.
        for low in range(0, frames.shape[1], PACKED_DIMS):
            lines = strip[low : low + PACKED_DIMS]
            for j in range(len(group)):
                values = group[j, low:]
                for k in range(len(lines)):
                    lines[k, j] = values[k]


@inner
def multiply(rows: np.ndarray, strips: np.ndarray, products: np.ndarray) -> None:
    """Fill `products` [rows, strips x lanes] with `rows` [rows, dims] times the packed frames."""
    for number in range(len(strips)):
        for top in range(0, len(rows), PANEL_ROWS):
            _panel(rows[top:], strips[number], products[top:], number * strips.shape[2])


@intrinsic
def _panel(_: Any, rows: Any, strip: Any, products: Any, column: Any) -> tuple[Any, Any]:
    """`products[:PANEL_ROWS, column : column + lanes] = rows[:PANEL_ROWS] @ strip`.

    All must be C-contiguous.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list) -> None:
        left, right, out = (
            context.make_array(signature.args[k])(context, builder, arguments[k]) for k in range(3)
        )
        size, index = rows.dtype.bitwidth // 8, cgutils.intp_t
        # LLVM splits a vector as wide as the strip into registers.
        vector = ir.VectorType(context.get_value_type(rows.dtype), STRIP_BYTES // size)
        first_lane = ir.VectorType(cgutils.int32_t, vector.count)(None)

        def address(array: Any, row: ir.Value, column: ir.Value) -> ir.Value:
            width = builder.extract_value(array.shape, 1)
            return builder.gep(array.data, [builder.add(builder.mul(row, width), column)])

        # With fewer rows than a panel, the last one is repeated.
        height, dims = cgutils.unpack_tuple(builder, left.shape)
        last = builder.sub(height, index(1))
        lines = [
            builder.select(builder.icmp_signed("<", row, last), row, last)
            for row in map(index, range(PANEL_ROWS))
        ]
        sums = {line: cgutils.alloca_once_value(builder, vector(None)) for line in lines}
        with cgutils.for_range(builder, dims) as loop:
            source = builder.bitcast(address(right, loop.index, index(0)), vector.as_pointer())
            across = builder.load(source, align=size)
            for line, total in sums.items():
                value = builder.load(address(left, line, loop.index))
                single = builder.insert_element(vector(None), value, index(0))
                down = builder.shuffle_vector(single, single, first_lane)
                product = builder.fmul(down, across, flags=FUSED)
                builder.store(builder.fadd(builder.load(total), product, flags=FUSED), total)
        for line, total in sums.items():
            target = builder.bitcast(address(out, line, arguments[3]), vector.as_pointer())
            builder.store(builder.load(total), target, align=size)

    return types.void(rows, strip, products, types.intp), generate
