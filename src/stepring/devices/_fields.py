"""Asks a vendor's library for the fields of one GPU."""

import math
from collections.abc import Callable, Mapping

Query = Callable[[], object]  # gives a number, or a dict of them by name


class Fields:
    """A field that fails is a gap. A query that the GPU or its driver lacks is not made again.

    A field may have a list of queries, of which the first that is not lacking is used.
    """

    def __init__(
        self,
        queries: Mapping[str, Query | list[Query]],
        error: type[Exception],
        is_permanent: Callable[[Exception], bool],
    ) -> None:
        self._queries = {k: v if isinstance(v, list) else [v] for k, v in queries.items()}
        self._error = error
        self._is_permanent = is_permanent

    def read(self) -> tuple[dict[str, float], Exception | None]:
        """The values, and the last failure that may pass."""
        values: dict[str, float] = {}
        failure = None
        for name, queries in self._queries.items():
            try:
                answer = self._ask(queries)
            except self._error as error:
                failure = error
                continue
            for key, value in answer.items() if isinstance(answer, dict) else [(name, answer)]:
                if isinstance(value, int | float) and math.isfinite(value):
                    values[key] = float(value)
        return values, failure

    def _ask(self, queries: list[Query]) -> object:
        while queries:
            try:
                return queries[0]()
            except (AttributeError, KeyError):  # bindings older than the query
                pass
            except self._error as error:
                if not self._is_permanent(error):
                    raise
            del queries[0]
        return None
