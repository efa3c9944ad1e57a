"""Changes that combine tensors of several checkpoints. A method is one short module here."""
