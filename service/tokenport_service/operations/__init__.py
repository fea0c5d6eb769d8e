"""The operations that routes request: encode, count, decode, chunk and chat."""
