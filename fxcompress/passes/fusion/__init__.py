"""Turn a graph into the fused parts that a device runs."""
