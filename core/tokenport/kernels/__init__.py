"""The general tokenization pipeline and row layout, compiled for both the CPU and the GPU.

Start at `segment.encode_segment`, which encodes the text between two safe boundaries.
"""
