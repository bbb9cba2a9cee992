"""Tensor-to-tensor mathematics. Nothing here knows a graph."""
