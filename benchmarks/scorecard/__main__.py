"""Scores the diagnosis on runs with known causes. The status is 1 if a gate is missed."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

from benchmarks.scorecard.real import make_real
from benchmarks.scorecard.scoring import missed_gates, score
from benchmarks.scorecard.simulated import make_simulated
from benchmarks.scorecard.table import table, totals

_KINDS = {"real": ("real", make_real), "simulated": ("sim", make_simulated)}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scorecard", description=__doc__)
    kinds = parser.add_mutually_exclusive_group()
    for kind in _KINDS:
        kinds.add_argument(
            f"--{kind}", dest="kind", action="store_const", const=kind, help=f"only {kind} runs"
        )
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="DIR",
        help="store the runs and their truth in DIR/real and DIR/sim, and use those already there",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="draw other jobs")
    parser.add_argument(
        "--only", default="", metavar="NAME", help="only runs with this in their name, like hang"
    )
    options = parser.parse_args()
    if options.seed < 0:
        parser.error("--seed must be 0 or more")

    scored = []
    place = contextlib.nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory()
    with place as directory:
        for kind in [options.kind] if options.kind else _KINDS:
            folder, make = _KINDS[kind]
            runs = make(Path(directory, folder), options.seed, options.only)
            if scores := [score(run) for run in runs]:
                print(*table(f"{kind} runs", scores), "", sep="\n", flush=True)
                scored.append(scores)
    if not scored:
        parser.error(f"no run has {options.only!r} in its name; names are like hang-0-12")
    if len(scored) > 1:
        print(*totals("real and simulated", [each for kind in scored for each in kind]), sep="\n")
    return int(any(map(missed_gates, scored)))


if __name__ == "__main__":
    sys.exit(main())
