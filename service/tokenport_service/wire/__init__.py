"""Serialization formats of requests and responses, and all kernels of the service."""
