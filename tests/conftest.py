def pytest_collection_modifyitems(items):
    """Starts the slowest file first, so that no worker is left running it alone at the end."""
    items.sort(key=lambda item: item.path.name != "test_bounds.py")
