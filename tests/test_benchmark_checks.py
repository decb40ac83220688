"""`scripts/benchmark --device cuda` must fail when a GPU's answer is wrong.

Errors are planted on the simulated one.
"""

import numpy as np
import pytest
import torch
from benchmarks.__main__ import main
from benchmarks.harness import disagreement
from simulated_gpu import simulated_gpu

from torchcrowd.dtw import searching
from torchcrowd.dtw.kernels import dispatch

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="the stand-in would hide the real GPU"
)


@pytest.fixture
def benchmark(monkeypatch, capsys):
    monkeypatch.setenv("TORCHCROWD_CACHE", "")  # restored afterwards, since the benchmark sets it
    monkeypatch.setattr("benchmarks.__main__.timed", lambda work, repeats: (1.0, work()))

    def run(words):
        with simulated_gpu():
            return main(words.split()), capsys.readouterr().out

    return run


def test_each_column_has_its_own_tolerance():
    wanted = np.column_stack([np.linspace(1e3, 1e6, 9), np.linspace(0.1, 0.2, 9)])
    assert disagreement(wanted * (1 + 1e-4), wanted) is None
    for wrong in (wanted * [1, 0], wanted * [1, 1.01], wanted * [1, np.nan], wanted[1:]):
        assert disagreement(wrong, wanted)
    assert disagreement(0 * wanted, 0 * wanted)


def test_cuffts_way_with_imaginary_edge_bins_is_survived_and_would_be_caught(
    benchmark, monkeypatch
):
    inverse = torch.fft.irfft

    def like_cufft(spectrum, size=None, *more, **keywords):
        values = inverse(spectrum, size, *more, **keywords)
        return (
            values + spectrum[..., :1].imag / size
            if spectrum.is_cuda and size in (8192, 16384)
            else values
        )

    def keeping_edge_bins(tensor, index, value, assign=torch.Tensor.__setitem__):
        if not tensor.is_complex():
            assign(tensor, index, value)

    monkeypatch.setattr(torch.fft, "irfft", like_cufft)
    assert benchmark("formulas --check --device cuda")[0] == 0
    monkeypatch.setattr(torch.Tensor, "__setitem__", keeping_edge_bins)
    status, table = benchmark("formulas --check --device cuda")
    assert status == 1 and "| formula_values | NO" in table


def test_a_kernel_that_is_one_column_off_is_caught(benchmark, monkeypatch):
    def shifted(queries, lengths, columns, rules):
        costs = right(queries, lengths, columns, rules)
        return costs.roll(1, 1) if queries.is_cuda else costs

    right = dispatch.end_costs
    monkeypatch.setattr(dispatch, "end_costs", shifted)
    status, table = benchmark("search --case search_hits --check --device cuda")
    assert status == 1 and "| search_hits | NO" in table


def test_a_path_that_stays_on_the_cpu_is_caught(benchmark, monkeypatch):
    monkeypatch.setattr(searching, "resolve_device", lambda *_: torch.device("cpu"))
    status, table = benchmark("search --case search_hits --check --device cuda")
    assert status == 1 and "the GPU was not used" in table


def test_a_loop_of_tiny_kernels_is_caught(capsys, monkeypatch):
    monkeypatch.setenv("TORCHCROWD_CACHE", "")
    assert main(["launches", "--case", "one_query"]) == 0
    monkeypatch.setattr("benchmarks.launches.one_kernel", dispatch.reference.end_costs)
    assert main(["launches", "--case", "one_query"]) == 1 and "OVER" in capsys.readouterr().out
