"""What the library's and the GPU's tests share."""
