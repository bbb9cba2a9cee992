"""Run a stretch of fused parts as one native call."""
