"""Decodes ids to text, in batches and in streams."""
