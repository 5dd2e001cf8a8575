"""The ranks arranged by the axes of the job's layout, each shaded by how much it worked."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element

import numpy as np

from stepring._words import duration
from stepring.steps import Numbers
from stepring.views import parallelism_sentences
from stepring.views.html._data import PageData
from stepring.views.html._markup import cut, legend, note, section, sentence, tag

_MOST_ROWS = 32
_MOST_COLUMNS = 64
_MOST_NUMBERED = 16  # columns, whose cells then show their ranks
_SHADES = (0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # over the median rank's work, at which each begins


def layout(page: PageData) -> Element | None:
    if (parallelism := page.report.parallelism) is None:
        return None
    words = tag("p", sentence(" ".join(parallelism_sentences(parallelism))))
    if (work := page.charts.work) is None:
        return section("layout", "Parallelism", words)
    # The pipeline runs down, and the largest other axis across.
    axes = dict(work.axes) or {"rank": work.ranks}
    names = sorted(axes, key=lambda name: (name != "pp", -axes[name].max()))[:2]
    down, across = ["", *names][-2:]
    row, rows = _bins(axes, down, _MOST_ROWS)
    column, columns = _bins(axes, across, _MOST_COLUMNS)
    seconds = work.total_s / work.steps
    over = seconds / max(float(np.median(seconds)), 1e-9) - 1
    busiest = {(row[place], column[place]): place for place in np.argsort(seconds).tolist()}
    numbered = len(columns) <= _MOST_NUMBERED

    def cell(place: int | None) -> Element:
        if place is None:
            return tag("td")
        rank, shade = work.ranks[place], np.searchsorted(_SHADES, over[place], "right")
        title = f"Rank {rank}: {duration(float(seconds[place]))} of work a step"
        return tag(f"td.late{shade}", str(rank) if numbered else None, title=title)

    head = tag("tr", tag("td"), (tag("th", each) for each in columns)) if numbered else None
    body = (
        tag("tr", tag("th", name), (cell(busiest.get((y, x))) for x in range(len(columns))))
        for y, name in enumerate(rows)
    )
    labels = ["as the median rank", *(f"{share:.0%}" for share in _SHADES)]
    labels[-1] += " more work, or above"
    how = f"Work leaves out the waits for other ranks. {cut(across, 20)} runs across."
    if len(busiest) < len(seconds):
        how += " A cell shows the busiest of its ranks."
    key = legend((f"late{shade}", label) for shade, label in enumerate(labels))
    return section("layout", "Parallelism", words, key, tag("table", head, body), note(how))


def _bins(axes: Mapping[str, Numbers], name: str, most: int) -> tuple[list[int], list[str]]:
    """Each rank's row or column, and their labels."""
    if name not in axes:
        return [0] * len(next(iter(axes.values()))), [""]
    values, places = np.unique(axes[name], return_inverse=True)
    size = -(-len(values) // most)
    return (places // size).tolist(), [f"{cut(name, 20)} {each}" for each in values[::size]]
