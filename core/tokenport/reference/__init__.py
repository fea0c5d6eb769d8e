"""The `tokenizers` library, which defines every result. Only this package imports it."""
