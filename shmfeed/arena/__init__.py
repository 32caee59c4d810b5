"""The arena in shared memory, and the layout of batches in it."""
