"""Number formats and memory layouts of compressed tensors."""
