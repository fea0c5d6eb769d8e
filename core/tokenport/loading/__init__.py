"""Finds a model's files, and reads its pipeline and its defaults from them."""
