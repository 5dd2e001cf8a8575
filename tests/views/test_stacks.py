"""Causes and stacks in the terminal's views."""

from dataclasses import replace

from rich.console import Console

from stepring.live._follower import follow
from stepring.model.report import StackGroup, group_title, stack_lines
from stepring.views import render_report
from stepring.views._top import Selection, top_frame
from support.findings import finding
from support.jobs import Script

LIBRARY = tuple(f"site-packages/torch/a.py:{line} g" for line in range(30))
ODD = ("train.py:8 main", *LIBRARY[:20], "[red]\x1b[2J.py:41 fetch", *LIBRARY[20:])
SHOWN = "[red]\\x1b[2J.py:41 fetch"


def explained():
    with Script("run", 0) as rank:
        rank.batches(0, 1, 2)
        rank.end(3, "failed")
    report = follow("run").report()
    groups = [StackGroup((1,), False, ODD), StackGroup((1,), True, ("data.py:3 read",))]
    groups += [StackGroup((rank, rank + 1), False, LIBRARY) for rank in (2, 4, 6)]
    fault = replace(report.faults[0], advice="Use less.")
    return replace(
        report,
        findings=[finding(cause="gc", stack=ODD, stacks=tuple(groups))],
        faults=[replace(fault, cause="out_of_memory", stack=("leak.py:2 grow",))],
    )


def test_the_programs_own_frames_and_the_innermost_outlast_the_rest():
    assert list(stack_lines(ODD, 3)) == [
        ("train.py:8 main", True),
        ("... 20 frames", False),
        (SHOWN, True),
        ("... 9 frames", False),
        (LIBRARY[-1], False),
    ]


def test_a_title_of_many_ranks_is_short_and_counts_them():
    title = group_title(StackGroup(tuple(range(0, 4000, 2)), False, ()))
    assert title.startswith("Ranks 0, 2, 4")
    assert title.endswith("(2,000 in all)")
    assert len(title) < 90


def test_the_report_gives_the_cause_and_the_odd_stacks_first():
    console = Console(width=120)
    with console.capture() as captured:
        console.print(render_report(explained()))
    text = " ".join(captured.get().split())
    assert "Cause: garbage collection." in text
    assert "Cause: out of memory." in text
    assert f"Rank 1: > train.py:8 main ... 20 frames > {SHOWN}" in text
    assert "Loader workers of rank 1: > data.py:3 read Ranks 2-3: ... 27 frames" in text
    assert "Next Use less." in text
    assert text.count("Use less.") == 2
    assert "and 2 more stacks" in text
    assert "Rank 0: > leak.py:2 grow" in text


def test_top_gives_the_cause_and_one_frame():
    frame = top_frame(Console(width=120, height=24), explained(), Selection(), live=False)
    lines = [line.plain.rstrip() for line in frame.lines]
    assert f"straggler (gc) 2 s  Rank 1 is slow. At {SHOWN}." in lines
    assert any(line.endswith("Cause: out of memory. At leak.py:2 grow.") for line in lines)
