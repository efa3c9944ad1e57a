"""Tensors whose stored bytes are not their elements: one module for each scheme."""
