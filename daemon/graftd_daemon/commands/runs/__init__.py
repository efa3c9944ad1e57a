"""Commands for all the checkpoints of a training run."""
