import functools

import pytest

import jaxkern
from bench.case import measure
from tests.benchmarks.fake_card import SteadyClock


@pytest.fixture
def measure_without_cupti(monkeypatch):
    monkeypatch.setattr("bench.timing.ROTATED_BYTES", 1)
    monkeypatch.setattr("bench.timing.MOST_CALLS_IN_A_BURST", 1)
    return lambda *cases: list(measure(cases, SteadyClock(), sustained=True, busy_rounds=1))


@pytest.fixture
def jaxkern_on_xla(monkeypatch):
    """Runs the contenders that ask for jaxkern's CUDA kernels on its reference."""

    def on_xla(operation, *args, **named):
        return operation(*args, **named | {"implementation": "xla"})

    for name in ("gemm", "ragged_dot", "attention"):
        monkeypatch.setattr(jaxkern, name, functools.partial(on_xla, getattr(jaxkern, name)))
