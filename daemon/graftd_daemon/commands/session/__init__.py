"""Commands about the session itself."""
