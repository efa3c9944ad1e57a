"""Reaching the daemon, and a client's place in a session."""
