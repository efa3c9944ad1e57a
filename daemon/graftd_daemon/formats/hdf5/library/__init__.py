"""The process that alone imports h5py."""
