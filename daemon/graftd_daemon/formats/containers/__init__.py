"""Checkpoints that are made of other checkpoints: pipelines, archives and compressed files."""
