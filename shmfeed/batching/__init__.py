"""The batch function: load, map and collate, into a sink. It is the same wherever it runs."""
