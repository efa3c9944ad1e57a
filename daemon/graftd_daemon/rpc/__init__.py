"""The wire: sockets, connections and requests. The only layer that imports pygls."""
