"""`make sanitize` needs a GPU. Without one, this checks that its cases exist and what it calls clean."""

import importlib
import itertools

import pytest

from tests import own_arrivals, sanitize


def test_every_case_is_still_in_the_suite():
    for file, name, case in itertools.chain(*sanitize.GROUPS.values()):
        test = getattr(importlib.import_module(f"tests.{file.replace('/', '.')}"), f"test_{name}")
        (mark,) = (mark for mark in test.pytestmark if mark.name == "parametrize")
        ids = [getattr(each, "values", [each])[0] for each in mark.kwargs.get("ids", mark.args[1])]
        assert case.removeprefix("cuda-").removeprefix("triton-") in ids


@pytest.mark.parametrize("name", own_arrivals.CHANGES)
def test_the_arrivals_that_racecheck_needs_changed_are_still_there(name):
    text = next((sanitize.ROOT / "kernels").rglob(name)).read_text()
    assert own_arrivals.changed(name, text) != text


@pytest.mark.parametrize(
    ("status", "log", "is_clean"),
    [
        (0, "a PASSED\nb PASSED\n========= ERROR SUMMARY: 0 errors", True),
        (0, "a PASSED\nb PASSED\n========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", True),
        (0, "a PASSED\nb PASSED\n========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)", False),
        (0, "a PASSED\nb SKIPPED\n========= ERROR SUMMARY: 0 errors", False),
        (1, "a PASSED\nb PASSED\n========= ERROR SUMMARY: 0 errors", False),
        (None, "a PASSED\nb PASSED", False),
    ],
    ids=["no errors", "no hazards", "a warning", "a skip", "a failure at exit", "a time-out"],
)
def test_a_run_is_clean_only_if_every_case_ran_and_nothing_was_reported(status, log, is_clean):
    assert sanitize.verdict(status, log, cases=2)[0] == is_clean
