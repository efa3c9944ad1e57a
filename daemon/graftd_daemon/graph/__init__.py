"""One model of a computation graph, and the surgery on it, shared by every graph format.

A graph is an ordinary tree. Each entry is an `Operation`, or a tensor that carries its operation in
its traits, and scopes are virtual directories. Operations refer to each other by name, as they do
in the file. What differs between formats is behind `Dialect`, which is the root's recipe.
"""
