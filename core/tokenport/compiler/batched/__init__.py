"""Compiles the tables of `kernels.batched`, from the stages that the general pipeline runs."""
