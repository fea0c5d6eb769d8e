"""JSON of any size, without a Python object per text or token. See `reader` and `writer`."""
