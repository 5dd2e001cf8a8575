"""Scores the diagnosis on runs with known causes. The status is 1 if a gate is missed."""

import argparse
import contextlib
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.scorecard.causes import cause_table, missed_cause_gates, score_causes
from benchmarks.scorecard.parallel import make_parallel
from benchmarks.scorecard.real import make_real
from benchmarks.scorecard.scoring import missed_gates, score
from benchmarks.scorecard.simulated import make_simulated
from benchmarks.scorecard.table import table, totals

_KINDS = {
    "real": ("real gloo jobs", make_real),
    "simulated": ("simulated data-parallel jobs", make_simulated),
    "no-collectives": (
        "simulated data-parallel jobs with no COMM span",
        partial(make_simulated, collectives=False),
    ),
    "parallel": ("simulated jobs with data, tensor and pipeline parallelism", make_parallel),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scorecard", description=__doc__)
    for kind, (words, _) in _KINDS.items():
        parser.add_argument(
            f"--{kind}", dest="kinds", action="append_const", const=kind, help=f"score {words}"
        )
    parser.add_argument(
        "--causes", action="store_true", help="score the cause of real jobs' findings"
    )
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="DIR",
        help="store the runs and their truth in DIR/KIND, and use those already there",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="draw other jobs")
    parser.add_argument(
        "--only", default="", metavar="NAME", help="only runs with this in their name, like hang"
    )
    options = parser.parse_args()
    if options.seed < 0:
        parser.error("--seed must be 0 or more")

    scored, outcomes = [], []
    everything = not options.kinds and not options.causes
    place = contextlib.nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory()
    with place as directory:
        for kind in _KINDS if everything else options.kinds or ():
            _, make = _KINDS[kind]
            runs = make(Path(directory, kind), options.seed, options.only)
            if scores := [score(run) for run in runs]:
                print(*table(f"{kind} runs", scores), "", sep="\n", flush=True)
                scored.append(scores)
        if everything or options.causes:
            outcomes = score_causes(Path(directory, "causes"), options.seed, options.only)
    if outcomes:
        print(*cause_table(outcomes), "", sep="\n")
    elif not scored:
        parser.error(f"no run has {options.only!r} in its name; names are like hang-0-12")
    if len(scored) > 1:
        print(*totals("all runs", [each for kind in scored for each in kind]), sep="\n")
    return int(any(map(missed_gates, scored)) or bool(missed_cause_gates(outcomes)))


if __name__ == "__main__":
    sys.exit(main())
