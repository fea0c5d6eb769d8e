"""Compiles a `tokenizer.json` to the tables that the kernels read. Start at `pipeline`."""
