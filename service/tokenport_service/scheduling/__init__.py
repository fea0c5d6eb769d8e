"""Decides whether, where and when a request runs: admission, cost and thread pools."""
