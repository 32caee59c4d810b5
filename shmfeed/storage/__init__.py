"""Bytes by range: local files and the disk cache. "Has it changed?" is asked here alone."""
