"""A run: the checkpoints that one training left behind, taken together and without sessions."""
