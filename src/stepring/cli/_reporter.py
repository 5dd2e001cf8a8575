"""The process that makes reports for a trainer's loggers, each time that it is asked.

It reads the whole run, where a helper reads its node's part, and it works beside an inline flusher.
"""

import json
import math
import re
import socket
import sys
import time
from statistics import median

from stepring._words import clause, plain
from stepring.diagnosis import load_rules
from stepring.live import Follower
from stepring.model.report import Report
from stepring.views import judge

_LONGEST_VERDICT = 4000  # MLflow's limit for a tag has been as low as 5,000
_MOST_LOSSES = 40


def main() -> None:
    run_path, stream, rules = sys.argv[1:]
    trainer = socket.socket(fileno=0)
    follower = Follower(run_path, saves=False)
    try:
        follower.rules = load_rules(rules or None)
    except ValueError:  # which the flusher warns of
        follower.rules = load_rules()
    losses: dict[str, float] = {}
    told = None
    while request := trainer.recv(1 << 14):
        final, ending = json.loads(request)
        began, numbers, verdict, error = time.process_time(), {}, None, None
        try:
            report = _report(follower, stream)
            losses = dict.fromkeys(losses, 0.0) | dict(report.loss_s)  # so that no line just stops
            numbers = _numbers(report, losses)
            gist = [(fix.kind, fix.finding) for fix in report.fixes]
            if final or gist != told:
                verdict, told = _verdict(report, ending), gist
        except Exception as failure:
            error = clause(failure)[:500] or type(failure).__name__
        answer = {"numbers": numbers, "verdict": verdict, "final": final, "error": error}
        trainer.send(json.dumps(answer | {"cost_s": time.process_time() - began}).encode())


def _report(follower: Follower, stream: str) -> Report:
    """Of the job that has `stream`. Another may have taken the run's name since."""
    state = follower.read()
    for use in range(state.uses, 0, -1):
        if any(each.stream == stream for each in state.use.processes):
            break
        follower.choose(use)
        state = follower.read()
    return follower.report()


def _numbers(report: Report, losses: dict[str, float]) -> dict[str, float]:
    if not report.batches:
        return {}
    rates = [rank.steps_per_s for rank in report.per_rank if rank.steps_per_s is not None]
    numbers = {
        "net_goodput": report.net_goodput,
        "goodput": report.goodput,
        "steps_per_s": median(rates) if rates else None,
        "samples_per_s": report.throughput.samples_per_s,
        "tokens_per_s": report.throughput.tokens_per_s,
        "mfu": report.throughput.mfu,
        "faults": len(report.faults),
    }
    for kind, seconds in list(losses.items())[:_MOST_LOSSES]:
        numbers["loss_s/" + re.sub(r"\W", "_", kind[:100], flags=re.ASCII)] = seconds
    return {
        f"stepring/{name}": float(value)
        for name, value in numbers.items()
        if value is not None and math.isfinite(value)
    }


def _verdict(report: Report, ending: str | None) -> str:
    verdict = judge(report)
    error = verdict.error or (ending and f"Training ended with {ending}.")
    lines = [verdict.headline, *([error] if error else [])]
    if not report.complete:
        lines.append("Events are absent from the record, so the figures may be off.")
    for title, reasons in (("Why", verdict.why), ("Next", verdict.next)):
        lines += [f"{title}:", *(f"- {each}" for each in reasons)] if reasons else []
    return "\n".join(map(plain, lines))[:_LONGEST_VERDICT]
