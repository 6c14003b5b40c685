"""`python -m jaxkern check`: every kernel that this GPU can take, against the reference."""
