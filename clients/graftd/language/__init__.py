"""The language of the shell, of scripts and of one-shot calls."""
