"""The changes that edits are made of, and the history that holds them."""
