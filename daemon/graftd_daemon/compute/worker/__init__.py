"""The one process that imports torch, and the daemon's channel to it."""
