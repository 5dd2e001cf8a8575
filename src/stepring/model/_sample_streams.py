"""What the two ends of event lines and of OTLP agree on, for streams of samples."""

import os
from collections.abc import Mapping

# As csrc/samples/origin.h exports them.
GAP_KEY = "stepring.samples.longest_gap_ns"
_INTERVAL_KEY = "stepring.samples.interval_ns"
DEFINITION = "METRIC"

# A request for logs with nothing but field 1000, which OTLP does not have, so that any other
# receiver sees an empty request. `serve` gives the answer as a partial success's warning.
OFFER = b"\xc2\x3e\x10stepring.samples"
WELCOME = "SAMPLES_WELCOME"


def samples_path(run_path: str) -> str:
    """It is laid out as a run directory is."""
    return os.path.join(run_path, "samples")


def checkpoint_note_path(run_path: str) -> str:
    """A file in which ranks tell the sampler the directory that their checkpoints go to."""
    return os.path.join(samples_path(run_path), "checkpoints")


def stored_about(exported: Mapping[str, str]) -> dict[str, str]:
    about = dict(exported)
    about[".longest_gap_ns"] = about.pop(GAP_KEY, "")
    about[".interval_ns"] = about.pop(_INTERVAL_KEY, "")
    return about
