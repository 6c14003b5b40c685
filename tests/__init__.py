import os

# Before NumPy loads. Test processes share the cores, and OpenBLAS's idle threads would spin on them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
