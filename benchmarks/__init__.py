"""Races shmfeed against other loaders. Run `python -m benchmarks --help`."""
