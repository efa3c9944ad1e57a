"""Commands that change names, places and values."""
