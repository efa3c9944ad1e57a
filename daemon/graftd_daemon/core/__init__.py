"""The immutable tree, its tensors, and the edits and history over it. Opens no file."""
