"""Pickles as inert data. Nothing that a pickle names is imported or called.

    bytes --opcodes--> raw graph --lifting--> tree --dumping--> bytes

Python's own unpickler is not used even with a harmless `find_class`: a few bytes can make it
allocate gigabytes, crash on a nested key, or run without end.
"""
