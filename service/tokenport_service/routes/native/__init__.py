"""The routes of Tokenport's native API."""
