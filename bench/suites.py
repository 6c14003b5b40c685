"""Every suite, by name. To add one, list it here and give it a pair of marker lines in docs/performance.md."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from bench import attention, gemm, startup
from bench.case import Case, measure
from bench.results import Row


@dataclass(frozen=True)
class Suite:
    about: str
    rows: Callable[[], Iterator[Row]]
    needs_gpu: bool = True


def comparison(about: str, cases: Iterable[Case]) -> Suite:
    listed = list(cases)
    return Suite(about, lambda: measure(listed))


SUITES = {
    "gemm": comparison("dense products against XLA and cuBLAS", (shape.case() for shape in gemm.DENSE)),
    "attention": comparison("forward attention against cuDNN", (shape.case() for shape in attention.FORWARD)),
    "gemm-models": comparison("products of public models", (shape.case() for shape in gemm.MODELS)),
    "attention-models": comparison("attention of public models", (shape.case() for shape in attention.MODELS)),
    "startup": Suite("import and compilation times; needs no GPU", startup.rows, needs_gpu=False),
}
