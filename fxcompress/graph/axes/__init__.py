"""Which axes of a graph must shrink together, and how to shrink them."""
