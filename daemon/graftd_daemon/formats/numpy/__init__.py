"""NumPy's files: `.npy` holds one array, and `.npz` is a zip of them."""
