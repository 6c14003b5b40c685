"""A pytest plug-in that compiles the kernels with two further barriers, so that racecheck can follow their rings.

One thread releases a stage for its whole warp or warpgroup. What orders the others' reads before that is invisible to
the tool: a `__syncwarp` that the assembler drops since the warp has not diverged, or a `wgmma` that all four warps must
have reached. These barriers stand in the same places, and order nothing else.
"""

from jaxkern.kernels import sources

_CHANGES = {
    "base.cuh": (
        "constexpr int WARP_THREADS",
        'DEVICE void meet_lanes() { __syncwarp(); asm volatile("bar.sync 15, 32;" ::: "memory"); }\n'
        "#define __syncwarp meet_lanes\n",
    ),
    "ring.cuh": (
        "    const u32 thread = threadIdx.x % WARPGROUP_THREADS;",
        "    meet_warps<4>(7 + threadIdx.x / WARPGROUP_THREADS);\n",
    ),
}


def with_explicit_syncs(headers):
    changed = dict(headers)
    for name, (place, addition) in _CHANGES.items():
        assert headers[name].count(place) == 1, f"{name} no longer has {place!r}"
        changed[name] = headers[name].replace(place, addition + place)
    return changed


def pytest_configure():
    headers = with_explicit_syncs(sources._headers())
    sources._headers = lambda: headers
