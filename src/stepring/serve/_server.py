"""Starts and stops the server."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from typing import NamedTuple

from stepring._warn import warn_once
from stepring.serve._access import TOKEN_VARIABLE, Access
from stepring.serve._store import Store
from stepring.serve._watch import Watch

try:
    from stepring.serve._grpc import serving_grpc
    from stepring.serve._http import serving_http
except ModuleNotFoundError as error:
    raise ImportError(
        f"serve needs stepring's `otlp` extra ({error}): pip install aiohttp grpcio"
    ) from error


class Urls(NamedTuple):
    grpc: str
    http: str


@contextlib.contextmanager
def serving(
    directory: str,
    host: str,
    grpc_port: int,
    http_port: int,
    access: Access,
    max_journal_bytes: int,
    watch: Watch | None = None,
) -> Iterator[Urls]:
    """Receive into `directory`, on other threads, until the block ends.

    `watch` has the metrics of the directory. It is for the caller to set it going.
    """
    host = host.strip("[]")
    if not host:
        raise ValueError("--host is empty: give an address, such as 0.0.0.0 for all of them")
    name = f"[{host}]" if ":" in host else host
    store = Store(directory, max_journal_bytes)
    scrape = (watch or Watch(directory, None)).scrape
    with (
        _claim(directory),
        serving_http(host, http_port, store, scrape, access) as http_port,
        serving_grpc(f"{name}:{grpc_port}", store, access) as grpc_port,
    ):
        if access.token is None and host not in ("127.0.0.1", "::1", "localhost"):
            warn_once("serve: open", f"anyone who can connect can add runs. Set {TOKEN_VARIABLE}.")
        base = f"{'https' if access.tls else 'http'}://{name}"
        yield Urls(f"{base}:{grpc_port}", f"{base}:{http_port}")


@contextlib.contextmanager
def _claim(directory: str) -> Iterator[None]:
    """A stream has one writer, so a directory has one server."""
    os.makedirs(directory, exist_ok=True)
    with open(os.path.join(directory, ".serve.lock"), "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno == errno.EWOULDBLOCK:
                raise OSError(f"{directory} has a server already: choose another --dir") from None
            warn_once("serve: lock", f"cannot lock {directory}, so run no other server on it")
        yield
