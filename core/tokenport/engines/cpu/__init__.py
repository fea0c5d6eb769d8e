"""Encodes on the CPU, one text block at a time, through a memo that all threads share."""
