"""LoRA adapters: what their keys and configs mean, and which weights of a model they update."""
