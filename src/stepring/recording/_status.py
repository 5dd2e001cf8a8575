"""How a span ended, as the ring and the journal number it."""

OK, FAILED, SKIPPED, ABORTED = range(4)
STATUS_NAMES = ("ok", "failed", "skipped", "aborted")
