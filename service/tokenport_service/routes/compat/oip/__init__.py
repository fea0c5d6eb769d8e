"""The Open Inference Protocol v2, as KServe and Triton implement it."""
