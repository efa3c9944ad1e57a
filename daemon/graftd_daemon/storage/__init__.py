"""Files: reading those that users own, replacing them atomically, and the journal."""
