"""The ASGI application that takes a request to its response."""
