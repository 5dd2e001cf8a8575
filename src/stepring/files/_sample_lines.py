"""Mends lines of samples that a person or a filter has been at."""

import contextlib
from collections.abc import Iterable, Iterator

from stepring.files._event_lines import Record
from stepring.model import DEFINITION, describe


def with_definitions(records: Iterable[Record]) -> Iterator[Record]:
    """Readers pass over a value whose metric is not defined, and take any text for a label."""
    defined: set[str] = set()
    for record in records:
        attributes = record.attributes
        if record.event == DEFINITION:
            defined.add(str(attributes.get("name")))
            yield record
            continue
        for name, value in list(attributes.items()):
            if isinstance(value, str) and name in defined:
                del attributes[name]  # such as "n/a", which is a gap
                with contextlib.suppress(ValueError):
                    attributes[name] = float(value)
            elif isinstance(value, int | float) and name not in defined:
                defined.add(name)
                unit, _, kind = describe(name)
                definition = {"name": name, "unit": unit, "kind": kind}
                yield record._replace(event=DEFINITION, attributes={**definition}, missing_before=0)
        yield record
