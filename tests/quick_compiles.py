"""Test programs are long and their arrays tiny, so on a CPU nearly all of the time would go to compiling them.

LLVM's optimisations are turned off, and so are XLA's MLIR fusion emitters, which take three times as long as those that
write LLVM IR directly. A program stays one LLVM module, since each has a fixed cost. XLA's own passes run as usual.
"""

import contextlib
from unittest import mock

import jax
from jax._src import compiler


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number // 128)


def _field(number, payload):
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


# The protocol buffer `executable_build_options { debug_options { xla_backend_extra_options { key: ... } } }`.
# Python has no other way to that map but XLA_FLAGS, which would hold for the whole process.
_WITHOUT_MLIR = _field(3, _field(3, _field(500, _field(1, b"xla_cpu_disable_new_fusion_emitters"))))


@contextlib.contextmanager
def quick_compiles():
    usual_options = compiler.get_compile_options

    def quick_options(*args, env_options_overrides=None, **named):
        overrides = {"xla_cpu_parallel_codegen_split_count": 1, **(env_options_overrides or {})}
        options = usual_options(*args, env_options_overrides=overrides, **named)
        return type(options).ParseFromString(options.SerializeAsString() + _WITHOUT_MLIR)

    jax.config.update("jax_disable_most_optimizations", True)
    try:
        with mock.patch.object(compiler, "get_compile_options", quick_options):
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", False)
