"""The process that imports transformers, and the code that runs in it."""
