"""Benchmarks of jaxkern against XLA, cuBLAS and cuDNN. `python -m bench --help` lists the suites."""

import os

# PyTorch shares the card. JAX reads this when it first uses a device, so it may have been imported already.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
