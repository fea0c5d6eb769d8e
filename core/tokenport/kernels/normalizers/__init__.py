"""Normalizers read the aligned `chars` of a pre-token, which is never empty, and write `out`.

Each returns the number of characters written, UNCHANGED, or BUFFER_FULL if `out` is too small.
"""
