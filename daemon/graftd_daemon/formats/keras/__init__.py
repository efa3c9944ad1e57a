"""What Keras expects of the HDF5 files that hold its weights, and its `.keras` archive."""
