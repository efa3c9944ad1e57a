"""The Python API. `methods` and `results` are generated from the command table."""
