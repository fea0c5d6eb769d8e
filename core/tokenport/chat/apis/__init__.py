"""The request schemas of chat APIs, converted as vLLM converts them."""
