"""Find attention in a graph, and rewrite it into the block-sparse op."""
