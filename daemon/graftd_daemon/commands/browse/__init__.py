"""Commands that move around the tree and show what is in it."""
