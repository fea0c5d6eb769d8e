"""`tokenport serve`: the processes and connections around the ASGI application."""
