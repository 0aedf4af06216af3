"""Compute budgets, each stated once. They bound time and memory, and a larger one should only make a fit slower."""

# The rows that one solve of a warm start sees. An estimate from so many has a standard error of about 1%.
SOLVER_ROWS = 10_000
# The rows for work that compares every pair of them, or that is repeated many times.
FEW_ROWS = 4000
# The numbers that are handled at once, 8 MB in single precision, and those that stay in the processor's cache.
CHUNK_CELLS = 2**21
CACHE_CELLS = 2**17
# The numbers that one intermediate array may hold.
MAX_CELLS = 2**24
# The gradient steps for each network that a warm start trains. Most stop far earlier, once their loss is flat.
WARM_START_STEPS = 4500
