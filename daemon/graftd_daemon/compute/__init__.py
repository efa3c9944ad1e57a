"""Arithmetic, which runs in a worker process, and the memory that keeps tensors resident."""
