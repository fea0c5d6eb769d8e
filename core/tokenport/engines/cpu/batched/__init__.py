"""Encodes a block's misses together, in loops that run over all of them and not over one word."""
