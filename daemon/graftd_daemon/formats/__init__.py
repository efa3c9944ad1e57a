"""Readers and writers. `registry` lists them, and `api` is what they share."""
