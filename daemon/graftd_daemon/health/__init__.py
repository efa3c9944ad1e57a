"""What is wrong with a checkpoint, and what can be rescued from it."""
