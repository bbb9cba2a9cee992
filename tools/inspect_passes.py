"""Print a model's graph after each pass. Takes the arguments of `fxcompress inspect`."""

import sys

from fxcompress.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "inspect")
    main()
