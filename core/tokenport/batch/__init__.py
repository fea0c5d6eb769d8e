"""The data of an encode call: its texts, their slices, their tokens, and the tensors."""
