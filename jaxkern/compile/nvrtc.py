"""NVRTC, from NVIDIA's wheel. It needs neither a GPU nor a driver."""

import contextlib
import ctypes
import functools
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_LIBRARY = "nvidia/cu13/lib/libnvrtc.so.13"
_SIGACTION_BYTES = 256  # More than any C library needs.
_start_lock = threading.Lock()


class Output(NamedTuple):
    cubin: bytes
    ptx: str
    log: str


@functools.cache
def _path() -> Path:
    for folder in sys.path:
        if (path := Path(folder, _LIBRARY)).is_file():
            return path
    raise RuntimeError("jaxkern compiles its kernels with NVRTC 13, which is missing: pip install nvidia-cuda-nvrtc")


@functools.cache
def identity() -> str:
    """Tells one build of the compiler from another without loading it, which a hit in the cache has no time for."""
    site_packages = _path().parents[_LIBRARY.count("/")]
    releases = sorted(folder.name for folder in site_packages.glob("nvidia_cuda_nvrtc-*.dist-info"))
    return f"{releases} {_path().stat().st_size}"


@functools.cache
def _library() -> ctypes.CDLL:
    # NVRTC opens its built-ins by bare name, which finds them only if they are loaded already.
    for builtins in _path().parent.glob("libnvrtc-builtins.so.13.*"):
        ctypes.CDLL(str(builtins))
    library = ctypes.CDLL(str(_path()))
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise RuntimeError(f"{function} failed with {_library().nvrtcGetErrorString(status).decode()}")


def _strings(texts: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{what}", program, buffer)
    return buffer.raw


@contextlib.contextmanager
def _keeping_action(number: signal.Signals) -> Iterator[None]:
    """Python's `signal` module knows nothing of a handler's flags, and works only in the main thread."""
    sigaction, saved = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, saved)
    try:
        yield
    finally:
        sigaction(number, saved, None)


@functools.cache
def _start() -> None:
    """NVRTC exits the process on SIGINT or SIGTERM while it parses its first program, so that one is empty.

    It then puts the handlers back with other flags, under which Ctrl-C would no longer interrupt a blocked call.
    """
    with _keeping_action(signal.SIGINT), _keeping_action(signal.SIGTERM):
        _compile("an empty program", "empty.cu", "", {}, ["--minimal", "--no-cache"])


def compile_program(name: str, file: str, source: str, headers: Mapping[str, str], flags: Sequence[str]) -> Output:
    with _start_lock:
        _start()
    return _compile(name, file, source, headers, flags)


def _compile(name: str, file: str, source: str, headers: Mapping[str, str], flags: Sequence[str]) -> Output:
    program = ctypes.c_void_p()
    contents, names = _strings(list(headers.values())), _strings(list(headers))
    _call(
        "nvrtcCreateProgram",
        ctypes.byref(program),
        source.encode(),
        file.encode(),
        len(headers),
        contents,
        names,
    )
    try:
        failed = _library().nvrtcCompileProgram(program, len(flags), _strings(flags))
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode()
        if failed:
            raise RuntimeError(f"NVRTC could not compile {name}:\n{log}")
        return Output(_fetch(program, "CUBIN"), _fetch(program, "PTX").rstrip(b"\0").decode(), log)
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))
