"""Tensors that are resident in shared memory or on a device."""
