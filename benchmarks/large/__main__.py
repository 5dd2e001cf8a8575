"""Writes a large run, and prints its truth."""

import argparse
from pathlib import Path

from benchmarks.large.job import FLUSH_NS, Job, write_job

parser = argparse.ArgumentParser(prog="python -m benchmarks.large", description=__doc__)
parser.add_argument("path", type=Path, help="the run directory to make")
parser.add_argument("--ranks", type=int, default=1024)
parser.add_argument("--events", type=int, default=100_000_000)
parser.add_argument("--attempts", type=int, default=2)
parser.add_argument("--full-chunks", action="store_true", help="and not one every 50 ms")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
if options.path.exists():
    parser.error(f"{options.path} exists: give a new directory")
flush_ns = 0 if options.full_chunks else FLUSH_NS
job = Job(options.ranks, options.events, options.attempts, flush_ns, options.seed)
try:
    print(write_job(options.path, job))
except ValueError as error:
    parser.error(str(error))
