"""Sorts more slices than memory holds, in a temporary file."""

import contextlib
import marshal
import sqlite3
from collections.abc import Iterator

from stepring.files._nesting import Slice


@contextlib.contextmanager
def explaining_sort_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise OSError(f"cannot sort the events: {error}. Point TMPDIR at more space") from error


class Sorter:
    """Use it within `explaining_sort_errors`."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("create table slices (source, start_ns, end_ns, slice)")
        self._waiting: list[tuple[int, int, int, bytes]] = []

    def add(self, source: int, span: Slice) -> None:
        self._waiting.append((source, span.start_ns, span.end_ns, marshal.dumps(tuple(span))))
        if len(self._waiting) >= 256:
            self._store()

    def in_order(self, source: int) -> Iterator[Slice]:
        """As `Nester` takes them. Of two with the same times, the later added is the outer."""
        self._store()
        order = "start_ns, end_ns desc"
        self._database.execute(f"create index if not exists in_order on slices (source, {order})")
        query = f"select slice from slices where source = ? order by {order}, rowid desc"
        return (Slice(*marshal.loads(row)) for (row,) in self._database.execute(query, (source,)))

    def median_ns(self) -> int:
        self._store()
        middle = "(select count(*) / 2 from slices)"
        query = f"select start_ns from slices order by start_ns limit 1 offset {middle}"
        return int((self._database.execute(query).fetchone() or (0,))[0])

    def close(self) -> None:
        self._database.close()

    def _store(self) -> None:
        self._database.executemany("insert into slices values (?,?,?,?)", self._waiting)
        self._waiting.clear()
