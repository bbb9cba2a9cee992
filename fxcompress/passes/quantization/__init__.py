"""The quantize step: prepare the graph, decide each weight once, and rewrite every graph to match."""
