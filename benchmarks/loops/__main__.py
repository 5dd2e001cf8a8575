"""Scores `stepring run` on generated PyTorch loops. The status is 1 if a gate is missed."""

import argparse
import sys
from dataclasses import replace

from benchmarks.loops.habits import TABLES, Plan, draw, program
from benchmarks.loops.scoring import missed_gates, table


def _habits(text):
    habits = dict(each.partition("=")[::2] for each in text.split())
    for name, habit in habits.items():
        if habit not in TABLES.get(name, ()):
            known = ", ".join(TABLES.get(name, TABLES))
            raise argparse.ArgumentTypeError(f"{name}={habit} is no habit; choose from {known}")
    return habits


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loops", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="draw other loops")
    parser.add_argument("--count", type=int, default=500, metavar="N", help="how many to draw")
    parser.add_argument("--jobs", type=int, default=6, metavar="N", help="how many run at once")
    parser.add_argument(
        "--only", type=int, nargs="+", metavar="N", help="these of the seed's loops"
    )
    parser.add_argument("--each", action="store_true", help="one loop for each habit, by itself")
    parser.add_argument(
        "--loop",
        type=_habits,
        nargs="+",
        metavar="HABITS",
        help="loops with just these habits, like 'step=gan source=get_batch'",
    )
    parser.add_argument("--show", action="store_true", help="print the loops, and run none")
    options = parser.parse_args()
    if options.count < 1 or options.jobs < 1:
        parser.error("--count and --jobs must be 1 or more")

    if options.each:
        options.loop = [{name: each} for name in TABLES for each in list(TABLES[name])[1:]]
    if options.loop:
        plans = dict(enumerate(replace(Plan(), **each) for each in options.loop))
    else:
        plans = {each: draw(options.seed, each) for each in options.only or range(options.count)}
    if options.show:
        print(*(f"# {plan}\n{program(plan)}" for plan in plans.values()), sep="\n\n")
        return 0

    from benchmarks.loops.running import score_all  # which imports PyTorch

    scores, listed = [], options.loop or options.only
    for number, each in zip(plans, score_all(plans.values(), options.jobs), strict=True):
        scores.append(each)
        if listed or each.misses:
            print(f"{number} {each.outcome}: {each.plan}", *each.misses, sep="\n    ", flush=True)
        if listed:
            print(*(f"    note: {note}\n" for note in each.notes), sep="", end="")
    if not listed:
        print("", *table(scores), sep="\n")
    missed = missed_gates(scores)
    print(*missed, sep="\n")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
