"""Commands that count and summarise."""
