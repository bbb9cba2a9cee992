"""DeepSpeed's configs, read as plans."""
