"""What every `stepring export` says of a run that has been folded."""

import sys
from collections.abc import Iterable

from stepring.files import folded_events
from stepring.run import Process


def tell_of_folded(processes: Iterable[Process]) -> None:
    if count := sum(map(folded_events, processes)):
        print(
            f"{count:,} events are not in this export: they were folded into totals to stay under"
            " max_journal_mb. Raise that to keep them in later runs.",
            file=sys.stderr,
        )
