"""Block-sparse attention for code that calls it directly: layouts, the fused op and its building blocks."""
