"""Replace files all at once or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX = ".fxcompress-staging-"


def _remove_abandoned(folder: Path) -> None:
    """A writer takes its lock before it makes `files`. So where that exists and the lock is free, it was killed."""
    for files in folder.glob(f"{_PREFIX}*/files"):
        with suppress(OSError):  # in use, or someone else's
            with FileLock(files.parent / "lock", blocking=False):
                shutil.rmtree(files)
            shutil.rmtree(files.parent)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A temporary folder inside `folder`, so that moving a file out of it is a rename."""
    folder.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(folder)
    with tempfile.TemporaryDirectory(dir=folder, prefix=_PREFIX) as path, FileLock(Path(path, "lock")):
        (files := Path(path, "files")).mkdir()
        yield files


def publish(staged: Path, destination: Path) -> None:
    with staged.open("r+b") as file:
        os.fsync(file.fileno())
    staged.replace(destination)
