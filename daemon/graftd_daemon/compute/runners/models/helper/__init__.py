"""The code that answers the requests. It runs in the helper process, never in the daemon."""
