"""Bounds on what a file may ask of the daemon, far above what real checkpoints need."""

MAX_DEPTH = 2_000
MAX_NODES = 20_000_000
MAX_HEADER_BYTES = 1 << 30
MAX_LITERAL_DEPTH = 100  # of a value in a result, since clients parse those recursively
MAX_RANK = 64
MAX_TENSOR_BYTES = 1 << 50
MAX_MESSAGE_DEPTH = 100  # of protocol buffers, as in their own parsers
MAX_NODE_OUTPUTS = 10_000
MAX_KEY_SEGMENTS = 64
MAX_BRACE_EXPANSIONS = 200_000

# A level of the tree costs a few Python frames. The daemon's threads are sized to match.
RECURSION_LIMIT = 12 * MAX_DEPTH
STACK_BYTES = 64 << 20
