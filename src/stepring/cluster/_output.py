"""Writes the files, and never over one that the user has edited."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from stepring.cluster._documents import Document

_RECORD = ".stepring-written.json"  # the digest of each file as it was written


def write_documents(directory: Path, documents: Sequence[Document], force: bool) -> list[str]:
    """Returns notes on the files of an earlier run that are no longer wanted."""
    texts = {each.path: each.text.encode() for each in documents}
    for path in texts:
        _check_place(directory / path)
    recorded = _read_record(directory)
    found = {
        path: _digest((directory / path).read_bytes())
        for path in texts.keys() | recorded.keys()
        if (directory / path).is_file()
    }
    digests = {path: _digest(text) for path, text in texts.items()}
    edited = {path for path in found if found[path] not in (recorded.get(path), digests.get(path))}
    if (at_risk := sorted(edited & texts.keys())) and not force:
        raise ValueError(
            f"nothing was written, since {directory} has files that were edited or are not"
            f" stepring's: {', '.join(at_risk)}. Give another --output, or --force to replace them."
        )

    for each in documents:
        _replace(directory / each.path, texts[each.path], each.secret)
    notes = []
    for path in sorted(found.keys() - texts.keys()):
        if path in edited:
            digests[path] = recorded[path]
            notes.append(f"Kept {path}, which you have edited, but these options do not use it.")
        else:  # or it would be installed with the rest
            (directory / path).unlink()
            notes.append(f"Removed {path}, which these options do not use.")
    # Against a digest, a password could be guessed.
    secret = any(each.secret for each in documents) or bool(edited - texts.keys())
    _replace(directory / _RECORD, json.dumps(digests, indent=1).encode(), secret)
    return notes


def _check_place(path: Path) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a directory; move it, or give another --output")
    for parent in path.parents:
        if parent.exists() and not parent.is_dir():
            raise ValueError(f"{parent} is not a directory; move it, or give another --output")


def _read_record(directory: Path) -> dict[str, str]:
    """Without a sound record, any file that differs counts as edited."""
    try:
        record = json.loads((directory / _RECORD).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    if not isinstance(record, dict):
        return {}
    inside = directory.resolve()
    paths = (path for path in record if (inside / path).parent.resolve().is_relative_to(inside))
    return {path: str(record[path]) for path in paths}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _replace(path: Path, content: bytes, secret: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".stepring-") as private:  # mode 700
        draft = Path(private, path.name)
        draft.write_bytes(content)
        draft.chmod(0o600 if secret else 0o644)  # the services run as other users
        draft.replace(path)
