"""Fill the GPU memory that a test is about to be given with NaN, so that an element no kernel wrote cannot pass.

XLA's allocator gives each request the smallest free block that fits, from that block's start. One NaN array would
therefore miss the gaps between live arrays, which is just where small results go. So `reserve` makes the pool a single
region, and `poison` requests small blocks first, which plug the gaps, and then large ones, which cover the front of
what is left.
"""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

ALL_ONES = np.uint32(0xFFFF_FFFF)  # NaN in every float type.
POOL_BYTES = 2**29
BLOCK_BYTES = (2**8, 2**12, 2**16, 2**20, 2**24)
BLOCKS_OF_EACH_SIZE = 24


@functools.partial(jax.jit, static_argnums=0)
def _block(size):
    return jnp.full(size // 4, ALL_ONES)


def _fill_and_free(sizes):
    device = jax.devices()[0]
    in_use = device.memory_stats()["bytes_in_use"]
    blocks = jax.block_until_ready([_block(size) for size in sizes])
    ranges = [range(block.unsafe_buffer_pointer(), block.unsafe_buffer_pointer() + block.nbytes) for block in blocks]
    for block in blocks:
        block.delete()
    deadline = time.monotonic() + 0.1  # The runtime may hold a block for a moment after its work is done.
    while device.memory_stats()["bytes_in_use"] > in_use and time.monotonic() < deadline:
        time.sleep(0.001)
    return ranges


def reserve():
    """Call before anything else is allocated: the pool's first region is as large as its first request."""
    _fill_and_free([POOL_BYTES])


def poison():
    """Returns the ranges of addresses that now hold NaN."""
    return _fill_and_free([size for size in BLOCK_BYTES for _ in range(BLOCKS_OF_EACH_SIZE)])
