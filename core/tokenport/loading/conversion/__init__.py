"""Builders that the file formats share, to convert a vocabulary to a `tokenizer.json`."""
