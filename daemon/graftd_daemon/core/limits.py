"""Bounds on what a file or a request may ask of the daemon, far above real needs."""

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
MAX_FILE_NAME_BYTES = 32_000  # or a URL's
MAX_PATH_CHARACTERS = 1_000_000
MAX_TEXT_GROWTH = 100_000_000  # the characters that braces or a replacement may make
MAX_PATTERN_SECONDS = 5  # of processor time, for each run of a regular expression
NAMES_PER_PATTERN_RUN = 10_000
MAX_REQUEST_VALUES = 2_000_000
MAX_BUILD_SECONDS = 30  # for transformers to build the model of a config, without its values
MAX_BUILD_BYTES = 4 << 30
MAX_EXPANSION = 100  # times the size of an archive or a compressed file, on top of the allowance
EXPANSION_ALLOWANCE = 256 << 20
MAX_ARCHIVE_FILES = 100_000
MAX_ZARR_CHUNK_BYTES = 16 << 30

# A level of the tree costs a few Python frames. The daemon's threads are sized to match.
RECURSION_LIMIT = 12 * MAX_DEPTH
STACK_BYTES = 64 << 20
