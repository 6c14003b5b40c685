"""From a planned kernel to its cubin: the compiler, what it reports, and the caches in front of it."""
