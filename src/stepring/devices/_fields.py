"""Asks a vendor's library for the fields of one GPU."""

import math
from collections.abc import Callable, Mapping


class Fields:
    """A field that fails is a gap. One that the GPU or its driver lacks is not asked for again."""

    def __init__(
        self,
        queries: Mapping[str, Callable[[], object]],
        error: type[Exception],
        is_lasting: Callable[[Exception], bool],
    ) -> None:
        self._queries = dict(queries)
        self._error = error
        self._is_lasting = is_lasting

    def read(self) -> tuple[dict[str, float], Exception | None]:
        """The values, and the last failure that may pass. A query gives a number or a dict."""
        values: dict[str, float] = {}
        failure = None
        for name, query in list(self._queries.items()):
            try:
                answer = query()
            except (AttributeError, KeyError):  # bindings older than the field
                del self._queries[name]
            except self._error as error:
                if self._is_lasting(error):
                    del self._queries[name]
                else:
                    failure = error
            else:
                for key, value in answer.items() if isinstance(answer, dict) else [(name, answer)]:
                    if isinstance(value, int | float) and math.isfinite(value):
                        values[key] = float(value)
        return values, failure
