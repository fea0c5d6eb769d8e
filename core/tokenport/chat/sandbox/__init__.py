"""Runs chat templates as `transformers` does, but faster, and within limits of time and memory."""
