"""Pruning: whole blocks, structured units, and single weights."""
