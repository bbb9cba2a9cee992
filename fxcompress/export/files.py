"""Replace files all at once or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A temporary folder inside `folder`, so that moving a file out of it is a rename."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".staging-") as path:
        yield Path(path)


def publish(staged: Path, destination: Path) -> None:
    with staged.open("r+b") as file:
        os.fsync(file.fileno())
    staged.replace(destination)
