"""Run a session's model in transformers, over its resident tensors."""
