"""The order of the stress tests, and what keeps one case's fault from failing the others."""

import os
import re

import jax
import numpy as np
import pytest

from tests.stress import draws

HAS_FAILED = pytest.StashKey[bool]()


def pytest_collection_modifyitems(items):
    """Random cases go last: there are many, and a run that is cut short should lose only some of those."""
    items.sort(key=lambda item: item.path.name == "test_random_cases.py")


@pytest.fixture
def is_rehearsal(pytestconfig):
    return pytestconfig.getoption("rehearse")


@pytest.fixture
def choose(is_rehearsal):
    """Maps the implementation that a test asks for to the one that runs."""
    return lambda implementation: "xla" if is_rehearsal else implementation


def _device_works():
    try:
        return np.asarray(jax.jit(lambda x: x + 1)(np.int32(1))) == 2
    except (RuntimeError, ValueError):
        return False


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.stash[HAS_FAILED] = item.stash.get(HAS_FAILED, False) or report.failed
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    """After a fault in a kernel, every later call of the process fails. xdist replaces a worker that exits."""
    if item.stash[HAS_FAILED] and item.get_closest_marker("stress") and not _device_works():
        if hasattr(item.config, "workerinput"):
            os._exit(1)
        item.session.shouldstop = "the CUDA context is lost"


@pytest.hookimpl(optionalhook=True)
def pytest_handlecrashitem(crashitem, report):
    """A worker that hangs or dies cannot describe its case."""
    if match := re.search(r"test_random_cases\.py::\w+\[(.+)\]", crashitem):
        with jax.default_device(jax.devices("cpu")[0]):
            report.longrepr = f"{report.longrepr}\n{match[1]}: {draws.draw(match[1])}"
