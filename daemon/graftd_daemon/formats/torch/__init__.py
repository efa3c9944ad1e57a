"""PyTorch's files: zip, the older non-zip form, TorchScript and distributed checkpoints."""
