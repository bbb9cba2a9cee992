"""Find the fastest or smallest plan within an accuracy budget, and show the proof."""
