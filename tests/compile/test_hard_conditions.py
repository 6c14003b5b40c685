"""Compiling among other processes and threads, on a disk that takes nothing, and under signals."""

import errno
import functools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from unittest.mock import Mock

import jax
import pytest

import jaxkern
from jaxkern.compile import disk_cache
from jaxkern.compile.compiler import compile_kernel
from tests.checks import check_gemm, count_launches, lower_for_cuda, spec
from tests.compile import child
from tests.compile.test_caches import as_in_a_new_process
from tests.compile.test_triton import copy
from tests.oracle import gemm_operands


def test_processes_on_one_cache_leave_one_entry_and_never_read_half_of_one(write_kernel, compilations, cache):
    kernel = write_kernel()
    with child.processes(3) as processes:
        cubins = {compiled.cubin for compiled in processes.map(compile_kernel, [kernel] * 3)}
        assert len(list(cache.iterdir())) == 1
        assert list(processes.map(child.rewrite_and_read, ["key"] * 3, [0.2] * 3)) == [{b"key" * 10_000}] * 3
    assert cubins == {compile_kernel(kernel).cubin}
    assert compilations.call_count == 0


def test_a_process_killed_amid_its_write_leaves_no_entry(write_kernel, compilations, cache):
    with child.processes() as process, pytest.raises(BrokenProcessPool):
        process.submit(child.compile_with_room_for, 1000, write_kernel(), is_fatal=True).result()
    assert [(path.suffix, path.stat().st_size) for path in cache.iterdir()] == [(".part", 1000)]
    assert compile_kernel(write_kernel()) == as_in_a_new_process(write_kernel())
    assert compilations.call_count == 1


def test_an_interrupted_write_leaves_no_draft(monkeypatch, cache):
    monkeypatch.setattr(Path, "replace", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        disk_cache.write("key", b"payload")
    assert list(cache.iterdir()) == []


@pytest.mark.parametrize("compiler", ["NVRTC", "Triton"])
def test_a_full_disk_costs_only_time(compiler, write_kernel, cache):
    kernel = write_kernel() if compiler == "NVRTC" else copy().kernel
    with child.processes() as process:
        compiled = process.submit(child.compile_with_room_for, 100, kernel).result()
    assert list(cache.iterdir()) == []
    assert compiled.cubin == compile_kernel(kernel).cubin


def test_a_read_only_cache_serves_what_it_has(write_kernel, compilations, cache, monkeypatch):
    stored = compile_kernel(write_kernel())
    for method in ("mkdir", "write_bytes", "replace", "unlink"):  # Permissions would not stop root.
        monkeypatch.setattr(Path, method, Mock(side_effect=OSError(errno.EROFS, "Read-only file system")))
    assert as_in_a_new_process(write_kernel()) == stored
    assert compile_kernel(write_kernel(value=2)).cubin != stored.cubin
    assert (compilations.call_count, len(list(cache.iterdir()))) == (2, 1)


def test_signals_during_a_compilation_reach_the_programs_own_handlers(write_kernel):
    with child.processes() as process:
        handled, is_unchanged = process.submit(child.compile_under_signals, write_kernel()).result()
    assert handled == {signal.SIGINT, signal.SIGTERM}
    assert is_unchanged


def test_tritons_compiler_loads_while_another_thread_imports_triton():
    with child.processes() as process:
        assert process.submit(child.import_tritons_stages_in_a_race).exception() is None


def test_threads_lower_for_their_own_targets_while_another_runs_the_interpreter():
    def lower(target, implementation):
        with jaxkern.options(target=target):
            return lower_for_cuda(functools.partial(jaxkern.gemm, implementation=implementation), *[spec(16, 16)] * 2)

    def interpret():
        with jax.default_device(jax.devices("cpu")[0]):
            check_gemm("triton", *gemm_operands(16, 16, 16))

    def with_the_others(job):
        together.wait()
        return job()

    lowerings = [functools.partial(lower, *each) for each in [("h100", "cuda"), ("a100", "triton")] * 2]
    together = threading.Barrier(len(lowerings) + 1, timeout=60)
    with ThreadPoolExecutor(together.parties) as threads:
        *programs, _ = threads.map(with_the_others, [*lowerings, interpret])
    assert list(map(count_launches, programs)) == [1] * len(lowerings)
    assert programs[0] != programs[1]
    assert programs == [lowering() for lowering in lowerings]
