"""Processes that have loaded neither compiler, and what they do under limits and signals that would harm pytest's."""

import ctypes
import importlib
import multiprocessing
import os
import resource
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait

from jaxkern.compile import disk_cache, nvrtc
from jaxkern.compile.compiler import compile_kernel


def processes(count=1):
    """They share the test's cache, and are forked from one that has imported JAX, which takes a second."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jaxkern"])
    return ProcessPoolExecutor(count, context, _use_cache, (str(disk_cache.folder()),))


def _use_cache(folder):
    os.environ["JAXKERN_CACHE_DIR"] = folder


def rewrite_and_read(key, seconds):
    """The distinct results of reading an entry between writes of it."""
    seen, deadline = set(), time.monotonic() + seconds
    while time.monotonic() < deadline:
        disk_cache.write(key, key.encode() * 10_000)
        seen.add(disk_cache.read(key))
    return seen


def compile_with_room_for(size, kernel, *, is_fatal=False):
    """No file can grow past `size`, even for root. The write that tries fails, or kills the process."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_fatal else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    sys.dont_write_bytecode = True
    return compile_kernel(kernel)


def _handler_and_flags(number):
    action = (ctypes.c_uint64 * 19)()
    ctypes.CDLL(None).sigaction(number, None, action)
    return action[0], action[17] % 2**32


def compile_under_signals(kernel):
    """The signals that reached their handlers, and whether those are installed as they were."""
    numbers, handled = (signal.SIGINT, signal.SIGTERM), set()
    for number in numbers:
        signal.signal(number, lambda number, _: handled.add(number))
    before = list(map(_handler_and_flags, numbers))
    nvrtc._start()
    with ThreadPoolExecutor(1) as thread:
        compiled = thread.submit(compile_kernel, kernel)
        while not compiled.done():
            for number in numbers:
                signal.raise_signal(number)
            time.sleep(0.001)
        compiled.result()
    return handled, list(map(_handler_and_flags, numbers)) == before


def import_tritons_stages_in_a_race():
    """Just as this thread comes to Triton's package, another gets there first."""
    rivals = []

    def let_a_rival_in(event, arguments):
        if event == "import" and arguments[0] == "triton" and not rivals:
            rivals.append(thread.submit(importlib.import_module, "triton"))
            wait(rivals, timeout=0.3)

    with ThreadPoolExecutor(1) as thread:
        sys.addaudithook(let_a_rival_in)
        importlib.import_module("jaxkern.compile.triton_stages")
        rivals[0].result()
