"""Compiles vocabularies and their algorithms. Start at `model`."""
