"""Whole numbers as Gray-coded bits, so that neighbouring values are one mutation apart."""

from collections.abc import Sequence

import numpy as np


def gene_bits(sizes: Sequence[int]) -> list[int]:
    """The bits of each gene, for genes with this many values."""
    return [max(1, (size - 1).bit_length()) for size in sizes]


def decode_genes(genomes: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """[candidates, genes] from [candidates, bits]: each gene's codes are spread evenly over range(its size)."""
    values = []
    for code, size in zip(np.split(genomes, np.cumsum(gene_bits(sizes))[:-1], axis=1), sizes, strict=True):
        bits = code.shape[1]
        number = np.logical_xor.accumulate(code, axis=1) @ 2 ** np.arange(bits)[::-1]
        values.append(number * size // 2**bits)
    return np.stack(values, axis=1)
