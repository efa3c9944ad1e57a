"""What the daemon and its clients agree on: framing, paths, wire values and errors.

Every one-shot call imports this package, so it imports as little as it can.
"""

__version__ = "0.2.0"

PROTOCOL_VERSION = 1
