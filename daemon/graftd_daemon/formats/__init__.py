"""Readers and writers. `table` lists them; `checkpoint` and `planning` are what they share."""
