"""Proves where a text can be split without changing its tokens."""
