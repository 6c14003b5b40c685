"""The record of the last full run on a GPU, and whether it still speaks for the sources.

CI has no GPU, so the record is the only evidence there that the kernels compute the right thing.
"""

import collections
import datetime
import hashlib
import importlib.metadata
import json
import platform
from pathlib import Path

import jax
import pytest

RECORD = Path("tests/gpu-record.json")
SOURCES = ("jaxkern", "kernels", "ffi")
PACKAGES = ("jax", "jaxlib", "numpy", "triton", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
NARROWING_OPTIONS = (
    *("keyword", "deselect", "ignore", "ignore_glob", "lf", "stepwise", "collectonly", "setuponly"),
    "target",
)


def hash_sources(root):
    """A hash of the names and contents of all of the package's files."""
    digest = hashlib.sha256()
    names = (path.relative_to(root) for folder in SOURCES for path in (root / folder).rglob("*") if path.is_file())
    for name in sorted(names):
        if not any(part.startswith(".") or part == "__pycache__" for part in name.parts):
            digest.update(name.as_posix().encode() + b"\0" + hashlib.sha256((root / name).read_bytes()).digest())
    return digest.hexdigest()


def describe(root):
    """One line on how far the record can be trusted."""
    if not (root / RECORD).exists():
        return f"GPU record: there is none. A full run on a Hopper GPU writes {RECORD}."
    record = json.loads((root / RECORD).read_text())
    verdict = "are unchanged" if record["sources"] == hash_sources(root) else "HAVE CHANGED"
    return (
        f"GPU record: {record['passed']} passed and {record['failed']} failed on {record['card']}, {record['date']}. "
        f"The package's sources {verdict} since."
    )


def _selects_every_gpu_test(config, root):
    paths = {(config.invocation_params.dir / argument).resolve() for argument in config.args}
    narrowed = any(config.getoption(name, None) for name in NARROWING_OPTIONS)
    return bool(paths & {root, root / "tests"}) and config.getoption("markexpr") in ("", "gpu") and not narrowed


def _versions():
    versions = {"python": platform.python_version(), "cuda": " ".join(jax.devices()[0].client.platform_version.split())}
    for package in PACKAGES:
        for distribution in importlib.metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    return versions


class GpuRecorder:
    """A pytest plugin. Under xdist it lives in the controller, which is sent every worker's reports."""

    def __init__(self, root):
        self.root = root
        self.sources = hash_sources(root)
        self.outcomes = {}
        self.collected_everything = True

    def pytest_collectreport(self, report):
        self.collected_everything &= not report.failed

    def pytest_runtest_logreport(self, report):
        decisive = report.when == "call" or not report.passed
        has_crashed = report.when == "???"  # xdist's report of a worker's death has no keywords.
        if ("gpu" in report.keywords or has_crashed) and decisive and self.outcomes.get(report.nodeid) != "failed":
            self.outcomes[report.nodeid] = report.outcome

    def pytest_sessionfinish(self, session, exitstatus):
        counts = collections.Counter(self.outcomes.values())
        ended = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) and not session.shouldfail
        full = ended and self.collected_everything and _selects_every_gpu_test(session.config, self.root)
        if full and counts["passed"] + counts["failed"]:
            record = {
                "card": jax.devices()[0].device_kind,
                "date": datetime.datetime.now(datetime.UTC).date().isoformat(),
                "versions": _versions(),
                **{outcome: counts[outcome] for outcome in ("passed", "failed", "skipped")},
                "triton_cases_per_test": f"{session.config.getoption('triton', 1):g}".replace("inf", "all"),
                "sources": self.sources,
            }
            (self.root / RECORD).write_text(json.dumps(record, indent=2) + "\n")

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(describe(self.root))
