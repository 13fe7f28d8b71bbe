"""Bounds on what attnc reads, far above real use. docs/reference/language.md lists them."""

SPEC_BYTES = 256 * 1024  # one `.kv` file, and also all the files that a spec imports
TEXT_FILE_BYTES = 64 * 1024 * 1024  # any other text file, such as a checkpoint's JSON
FILES = 100
NESTING = 100  # of an expression, of a mask or bias, and of JSON data
CALL_NESTING = 120  # of expressions under evaluation, through every call in progress
STEPS = 1_000_000
LIST_ITEMS = 65_536
TEXT_LENGTH = 4096
WHOLE_NUMBER = 2**63
FORMULA_NODES = 2000
BLOCK_TOKENS = 64
COUNT = 2**31  # widths, token ids, capacities, and the constants of a mask or bias
TENSORS = 65_536
BLOCKS = 128  # of each of attention groups, targets and features
LAYERS = 1024
HEADS = 1024
HEAD_DIM = 4096
TAPS = 64  # of a convolution
EXPERTS = 4096  # in a layer
MISTAKES = 20  # shown at once
