"""Reads file: URLs, within the folder of --allowed-local-media-path."""

import os
import stat
from pathlib import Path

from pdserve.common.errors import UserError
from pdserve.router.fetching.errors import FetchError, TooLargeError


class LocalFolder:
    def __init__(self, setting: str) -> None:
        self._root = Path(os.path.realpath(Path(setting).expanduser()))
        if not self._root.is_dir():
            raise UserError(f"--allowed-local-media-path: {setting} is not a folder")

    def read(self, path: str, max_bytes: int) -> bytes:
        """Blocks. Every refusal has the same message, so that a client cannot learn which files exist."""
        try:
            with os.fdopen(self._open(path), "rb") as file:
                if os.fstat(file.fileno()).st_size > max_bytes:
                    raise TooLargeError(max_bytes)
                return file.read(max_bytes)
        except (OSError, ValueError):
            raise FetchError("it is not a readable file within --allowed-local-media-path") from None

    def _open(self, path: str) -> int:
        """Links are resolved first, and none is followed afterwards, so one that is swapped in leads nowhere."""
        *folders, name = Path(os.path.realpath(path)).relative_to(self._root).parts
        parent = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for folder in folders:
                child = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
                os.close(parent)
                parent = child
            # Opening a device can have effects, and opening a pipe can block.
            if not stat.S_ISREG(os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode):
                raise ValueError("not a regular file")
            return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        finally:
            os.close(parent)
