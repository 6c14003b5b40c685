"""Kernel sources, and the headers that are generated for each plan."""
