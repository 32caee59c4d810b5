"""Image files: their headers, their decoders, and masks."""
