"""Unsaved edits on disk, and their recovery."""
