"""Commands that show a session's history, and move through it."""
