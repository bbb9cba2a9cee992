"""Capture, patterns and the rewrite driver. Nothing here knows a compression technique."""
