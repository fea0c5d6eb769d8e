"""Splits texts into chunks of at most `max_length` tokens."""
