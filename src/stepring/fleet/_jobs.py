"""Reads one run directory, and leaves it as it was."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from stepring._words import clause, counted
from stepring.diagnosis import RuleSet
from stepring.fleet._parts import parts_of
from stepring.fleet._rows import DAMAGED, Job, RunRow
from stepring.live import Follower
from stepring.model import SECOND
from stepring.model.report import Report
from stepring.run import Use

_STARTING_S = 10  # a run directory may be this old before it has an event
_ABANDONED_NS = 24 * 3600 * SECOND


class Read(NamedTuple):
    jobs: list[Job]
    lasting: bool = False  # the result holds until a file changes
    closed: bool = False  # and no process's folder can gain a file


def read_run(path: str, name: str, rules: RuleSet) -> Read:
    """`name` is its path from the folder."""
    try:
        follower = Follower(path, rules, saves=False)
        state = follower.read()
        jobs, lasting = [], not any(each.running for each in state.processes)
        ended = all(each.facts["ended"] and not each.received for each in state.processes)
        for number in range(1, state.uses + 1):
            follower.choose(number)
            report = follower.report()
            if not report.attempts:
                return Read([_without_events(path, name, report)])
            jobs.append(_job(name, report, follower.read().use))
        if jobs[-1].row.state == "unknown":  # to a server, a job that hangs is only silent
            lasting &= time.time_ns() - max(p.last_ns for p in state.processes) > _ABANDONED_NS
        return Read(jobs, lasting, ended and all(job.row.complete for job in jobs))
    except (ValueError, OSError) as error:
        return Read([unreadable(name, clause(error))])
    except Exception as error:  # whatever a damaged record leads to, the other runs go on
        return Read([unreadable(name, f"reading it failed: {error!r}")])


def unreadable(name: str, why: str) -> Job:
    return Job(RunRow(os.path.basename(name), name, DAMAGED, damage=why))


def _job(name: str, report: Report, use: Use) -> Job:
    parts = list(parts_of(report, use.attempts))
    row = RunRow(
        run=report.run,
        path=name,
        state=report.state,
        use=report.use,
        uses=report.uses,
        start_ns=use.attempts[0].first_ns,
        wall_s=report.wall_s,
        goodput=report.goodput,
        net_goodput=report.net_goodput,
        loss_s=dict(report.loss_s),
        samples_per_s=report.throughput.samples_per_s,
        tokens_per_s=report.throughput.tokens_per_s,
        ranks=len(report.ranks),
        hosts=[part.host for part in parts],
        attempts=report.attempts,
        faults=len(report.faults),
        complete=report.complete,
        damage=_damage(report),
    )
    return Job(row, parts)


def _without_events(path: str, name: str, report: Report) -> Job:
    journal = Path(path, "journal")
    young = time.time() - journal.stat().st_mtime < _STARTING_S
    if not (damage := _damage(report)) and young and all(map(Path.is_dir, journal.iterdir())):
        return Job(RunRow(report.run, name, report.state))
    return unreadable(name, damage or "it has no events")


def _damage(report: Report) -> str | None:
    said = [
        f"{counted(count, noun)} {what}"
        for key, noun, what in (
            ("skipped_bytes", "byte", "could not be read"),
            ("missing", "event", "went missing"),
        )
        if (count := report.events[key])
    ]
    return " and ".join(said) or None
