"""Expands the marker of each image to the tokens that the model's processor would give."""
