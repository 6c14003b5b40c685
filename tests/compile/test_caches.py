"""A kernel is compiled once, again whenever anything that it is made from changes, and whatever the cache's state."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import DEFAULT

import pytest

from jaxkern.compile import compiler, disk_cache, nvrtc
from jaxkern.compile.compiler import compile_kernel
from jaxkern.kernels import sources


def as_in_a_new_process(kernel):
    compiler._compiled.clear()
    return compile_kernel(kernel)


def test_a_process_keeps_what_it_has_compiled(write_kernel, compilations, cache):
    first = compile_kernel(write_kernel())
    (entry,) = cache.iterdir()
    entry.unlink()
    assert compile_kernel(write_kernel()) is first
    assert compilations.call_count == 1


@pytest.mark.smoke
def test_a_hit_on_disk_compiles_nothing_and_gives_back_the_cubin_ptx_and_log(write_kernel, compilations):
    first = compile_kernel(write_kernel())
    assert first.cubin.startswith(b"\x7fELF")
    assert as_in_a_new_process(write_kernel()) == first
    assert compilations.call_count == 1


DAMAGE = {
    "emptied": lambda entry: b"",
    "cut within the digest": lambda entry: entry[:10],
    "cut by a byte": lambda entry: entry[:-1],
    "a bit flipped": lambda entry: entry[:-100] + bytes([entry[-100] ^ 1]) + entry[-99:],
    "extended": lambda entry: entry + b"\0",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_compiled_again_and_mended(damage, write_kernel, compilations, cache):
    first = compile_kernel(write_kernel())
    (entry,) = cache.iterdir()
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    for _ in range(2):
        assert as_in_a_new_process(write_kernel()).cubin == first.cubin
        assert compilations.call_count == 2


def test_a_sound_entry_under_another_key_is_a_miss(cache):
    disk_cache.write("one", b"payload")
    (cache / "other").write_bytes((cache / "one").read_bytes())
    assert (disk_cache.read("one"), disk_cache.read("other")) == (b"payload", None)


def test_a_folder_that_cannot_be_made_costs_only_time(write_kernel, compilations, cache):
    cache.write_text("A file is in the way, which stops even root.")
    assert compile_kernel(write_kernel()).cubin == as_in_a_new_process(write_kernel()).cubin
    assert compilations.call_count == 2


def test_a_write_that_fails_leaves_no_draft_behind(cache):
    (cache / "key").mkdir(parents=True)
    disk_cache.write("key", b"payload")
    assert disk_cache.read("key") is None
    assert [path.name for path in cache.iterdir()] == ["key"]


@pytest.mark.parametrize(
    "change",
    [{"body": "data[1] = Plan::value;"}, {"value": 2}, {"name": "renamed"}],
    ids=["source", "constant", "name"],
)
def test_a_changed_kernel_is_a_miss(change, write_kernel):
    assert compile_kernel(write_kernel()).ptx != as_in_a_new_process(write_kernel(**change)).ptx


def test_another_architecture_is_a_miss(write_kernel):
    assert ".target sm_90a" in compile_kernel(write_kernel()).ptx
    assert ".target sm_80" in compile_kernel(replace(write_kernel(), arch="sm_80")).ptx


@pytest.mark.parametrize("changed", ["header", "compiler", "flags"])
def test_the_same_kernel_is_a_miss_after_a_change_of(changed, write_kernel, compilations, monkeypatch):
    compile_kernel(write_kernel())
    headers = {**sources._headers(), "base.cuh": "// Edited.\n" + sources._headers()["base.cuh"]}
    patches = {
        "header": (sources, "_headers", lambda: headers),
        "compiler": (nvrtc, "identity", lambda: "another release"),
        "flags": (compiler, "_FLAGS", (*compiler._FLAGS, "--use_fast_math")),
    }
    monkeypatch.setattr(*patches[changed])
    as_in_a_new_process(write_kernel())
    assert compilations.call_count == 2


def test_threads_that_want_one_kernel_share_one_compilation(write_kernel, compilations):
    kernel, together = write_kernel(), threading.Barrier(8)

    def want(_):
        together.wait(timeout=30)
        return compile_kernel(kernel)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(want, range(8)))
    assert all(result is results[0] for result in results)
    assert compilations.call_count == 1


def test_different_kernels_compile_side_by_side(write_kernel, compilations):
    kernels, both_inside = [write_kernel(name=name) for name in ("left", "right")], threading.Barrier(2)

    def meet(*_):
        both_inside.wait(timeout=30)
        return DEFAULT

    compilations.side_effect = meet
    with ThreadPoolExecutor(2) as pool:
        left, right = pool.map(compile_kernel, kernels)
    assert ".entry left(" in left.ptx
    assert ".entry right(" in right.ptx


@pytest.mark.parametrize(
    ("own", "xdg", "expected"),
    [
        ("/named", "/xdg", "/named"),
        ("~/named", "", "/home/someone/named"),
        ("", "/xdg", "/xdg/jaxkern"),
        ("", "", "/home/someone/.cache/jaxkern"),
    ],
)
def test_the_folder_is_the_named_one_or_else_under_the_users_cache(own, xdg, expected, monkeypatch):
    for variable, value in {"JAXKERN_CACHE_DIR": own, "XDG_CACHE_HOME": xdg, "HOME": "/home/someone"}.items():
        monkeypatch.setenv(variable, value)
    assert disk_cache.folder() == Path(expected)
