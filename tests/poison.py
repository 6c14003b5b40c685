"""Fill the GPU memory that a test is about to be given with NaN, so that an element no kernel wrote cannot pass.

XLA's allocator serves each request from the smallest free block that fits. Freeing one NaN array is therefore not
enough: small results would go to the gaps between live arrays, where an earlier test may have left the right answer.
So the gaps are plugged for as long as the test runs, and the poisoned block is left as the smallest that is free:

    | live | plug | live | plug |  poisoned, free  | plugs |          the rest of the pool, free          |
"""

import contextlib
import functools
import os
import time

import jax
import jax.numpy as jnp
import numpy as np

ALL_ONES = np.uint32(0xFFFF_FFFF)  # NaN in every float type.
POOL_BYTES = 2**29
POISONED_BYTES = 2**27
PLUG_BYTES = (2**22, 2**18, 2**14, 2**11, 2**8)  # Down to the allocator's smallest block.
MOST_PLUGS_OF_A_SIZE = 64


@functools.partial(jax.jit, static_argnums=0)
def _nan_block(size):
    return jnp.full(size // 4, ALL_ONES)


def _bytes_in_use():
    return jax.devices()[0].memory_stats()["bytes_in_use"]


def _free(block):
    """The runtime may hold a block for a moment after its work is done, so this waits for the allocator to have it."""
    in_use, deadline = _bytes_in_use(), time.monotonic() + 0.1
    block.block_until_ready().delete()
    while _bytes_in_use() >= in_use and time.monotonic() < deadline:
        time.sleep(0.001)


def has_pool():
    """Under `make sanitize` each array is an allocation of its own, and there is nothing to fill beforehand."""
    return os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR") != "platform"


def reserve():
    """Call before anything else is allocated: the pool's first region is as large as its first request."""
    _free(_nan_block(POOL_BYTES))


@contextlib.contextmanager
def poisoned():
    """Yields the range of addresses that hold NaN and that the next allocations come from."""
    block = _nan_block(POISONED_BYTES)
    start = block.unsafe_buffer_pointer()
    end = start + POISONED_BYTES
    plugs = []
    for size in PLUG_BYTES:
        for _ in range(MOST_PLUGS_OF_A_SIZE):
            plugs.append(_nan_block(size))
            if end <= plugs[-1].unsafe_buffer_pointer() < end + sum(PLUG_BYTES):  # No gap this large is left.
                break
    _free(block)
    yield range(start, end)
