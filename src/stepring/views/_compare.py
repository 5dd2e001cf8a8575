"""A comparison of two runs, for a terminal."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from stepring._words import counted, duration, percent, plain, rate
from stepring.model.report import ComparedRun, Comparison, Finding

_MOST_PHASES = 12
_MOST_FINDINGS = 5
_MOST_TIMES = 100  # a part that grew more than this was next to nothing
_NOTABLE = 0.01  # of a step: a smaller change is not coloured
_VISIBLE = 0.001  # and a smaller part is not listed


def render_comparison(comparison: Comparison) -> RenderableType:
    a, b = comparison.a, comparison.b
    return Group(
        Text(plain(comparison.verdict), "bold"),
        *(Text(warning, "yellow") for warning in comparison.warnings),
        "",
        _title("A", a),
        _title("B", b),
        "",
        _figures(a, b),
        *_fix_first(b),
        *_findings("New in B", "red", comparison.findings_came),
        *_findings("Gone from B", "green", comparison.findings_went),
        *_gate(comparison),
    )


def _title(label: str, side: ComparedRun) -> Text:
    sizes = f"{counted(side.ranks, 'rank')}, {counted(side.batches, 'batch')}"
    details = f"  {sizes}, {duration(side.wall_s)}"
    return Text.assemble((label, "bold"), "  ", plain(side.run), (details, "dim"))


def _signed(value: float, show: Callable[[float], str]) -> str:
    return ("+" if value > 0 else "-") + show(abs(value)) if value else ""


def _figures(a: ComparedRun, b: ComparedRun) -> Table:
    table = Table(box=None, header_style="dim", padding=(0, 2, 0, 0), pad_edge=False)
    table.add_column(overflow="fold", max_width=36)
    for heading in ("A", "B", "change", ""):
        table.add_column(heading, justify="right", no_wrap=True)

    def row(name: str, x: float, y: float, show: Callable[[float], str], harm: float) -> None:
        change = y - x if abs(y - x) > 1e-6 * x else 0  # which is all that float32 holds
        style = "red" if harm >= _NOTABLE else "green" if harm <= -_NOTABLE else "dim"
        if show is percent:
            absolute, relative = _signed(change, lambda share: f"{100 * share:.1f} points"), ""
        else:
            absolute = _signed(change, show)
            relative = _signed(change / x, percent) if y < _MOST_TIMES * x else ""
        changes = Text(absolute, style), Text(relative, style)
        table.add_row(Text(plain(name)), show(x), show(y), *changes)

    def section(title: str, x: Mapping[str, float], y: Mapping[str, float], whole: float) -> None:
        pairs = {name: (x.get(name, 0), y.get(name, 0)) for name in (*x, *y)}
        names = sorted(
            (name for name, pair in pairs.items() if max(pair) >= _VISIBLE * whole),
            key=lambda name: -abs(pairs[name][1] - pairs[name][0]),
        )
        table.add_row()
        table.add_row(Text(title, "bold"))
        for name in names[:_MOST_PHASES]:
            before, after = pairs[name]
            row(f"  {name}", before, after, duration, (after - before) / whole)
        if len(names) > _MOST_PHASES:
            table.add_row(Text(f"  and {len(names) - _MOST_PHASES:,} more: see --json", "dim"))

    for name, old, new, show, sense in (
        ("Net goodput", a.net_goodput, b.net_goodput, percent, -1),
        ("Mean step", a.step_mean_s, b.step_mean_s, duration, 1),
        ("Median step", a.step_median_s, b.step_median_s, duration, 1),
        ("Steps a second, overall", a.steps_per_s, b.steps_per_s, rate, -1),
    ):
        row(name, old, new, show, sense * (new - old) / (old or 1))
    for name, before, after, show in (
        ("Tokens a second", a.throughput.tokens_per_s, b.throughput.tokens_per_s, rate),
        ("Samples a second", a.throughput.samples_per_s, b.throughput.samples_per_s, rate),
        ("MFU", a.throughput.mfu, b.throughput.mfu, percent),
    ):
        if before and after:
            row(name, before, after, show, 1 - after / before)
    x, y = ({"training": side.net_goodput * side.wall_s, **side.loss_s} for side in (a, b))
    if a.batches == b.batches:
        section("Where the time went", x, y, a.wall_s)
    else:
        x, y = ({k: s / n for k, s in z.items()} for z, n in ((x, a.batches), (y, b.batches)))
        section("Where the time went, per step", x, y, a.wall_s / a.batches)
    section("Phases of a step", a.phase_s, b.phase_s, a.step_mean_s)
    return table


def _fix_first(side: ComparedRun) -> Iterator[RenderableType]:
    for fix in side.fixes[:1]:
        yield Text("\nFix first in B", "bold")
        line = f"{fix.kind}, {duration(fix.saving_s)} ({percent(fix.share)}). {fix.advice}"
        yield Padding.indent(Text(plain(line)), 2)


def _findings(title: str, style: str, findings: Sequence[Finding]) -> Iterator[RenderableType]:
    if findings:
        yield Text(f"\n{title}", "bold")
    for finding in findings[:_MOST_FINDINGS]:
        line = Text.assemble((plain(finding.type), style), "  ", plain(finding.summary))
        yield Padding.indent(line, 2)
    if len(findings) > _MOST_FINDINGS:
        yield Text(f"  and {len(findings) - _MOST_FINDINGS:,} more: see --json", "dim")


def _gate(comparison: Comparison) -> Iterator[Text]:
    if comparison.passed is not None:
        word = ("Passed", "bold green") if comparison.passed else ("Failed", "bold red")
        change, limit = comparison.change, comparison.fail_over
        line = f": the mean step changed by {change:+.2%}, and the limit is {limit:+g}%."
        yield Text.assemble("\n", word, line)
