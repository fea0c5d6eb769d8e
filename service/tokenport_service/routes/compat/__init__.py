"""Other servers' protocols, each translated to the same operations as the native routes."""
