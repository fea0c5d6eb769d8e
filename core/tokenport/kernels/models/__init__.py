"""Models append a pre-token's tokens at `out[count:]`, and return the new count or BUFFER_FULL."""
