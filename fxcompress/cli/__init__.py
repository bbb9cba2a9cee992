"""The `fxcompress` command."""
