"""Tensors, and the graph of lazy bytes beneath them."""
