"""Replaces a small file that others may be reading."""

import contextlib
import os


def replace_file(path: str, content: bytes, mode: int | None = None) -> None:
    """In one step, so that no reader sees half of it."""
    temporary = f"{path}.{os.urandom(4).hex()}.tmp"  # another node may be writing it too
    try:
        with open(temporary, "xb") as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            file.write(content)
        os.replace(temporary, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
