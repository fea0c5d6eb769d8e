"""Metrics, logs and traces. None of them contains request text."""
