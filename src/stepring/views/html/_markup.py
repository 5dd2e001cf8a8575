"""The parts that the page is built from. Every string given to them ends up as text."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias
from xml.etree.ElementTree import Element

from stepring._words import plain

Child: TypeAlias = "Element | str | Iterable[Child] | None"

_LONGEST_LABEL = 80
_LONGEST_SENTENCE = 600


def cut(text: object, most: int = _LONGEST_LABEL) -> str:
    """`text` with its control characters spelled out, in at most `most` characters."""
    shown = plain(str(text)[: most + 1])
    return shown if len(shown) <= most else shown[: most - 1] + "…"


def sentence(text: object) -> str:
    return cut(text, _LONGEST_SENTENCE)


def tag(selector: str, *children: Child, **attributes: object) -> Element:
    """An element from a selector such as `p.note`. `_` in an attribute's name stands for `-`."""
    name, *classes = selector.split(".")
    element = Element(name, {"class": " ".join(classes)} if classes else {})
    for key, value in attributes.items():
        element.set(key.replace("_", "-"), str(value))
    _append(element, children)
    return element


def _append(element: Element, child: Child) -> None:
    if isinstance(child, Element):
        element.append(child)
    elif isinstance(child, str) and len(element):
        element[-1].tail = (element[-1].tail or "") + child
    elif isinstance(child, str):
        element.text = (element.text or "") + child
    elif child is not None:
        for each in child:
            _append(element, each)


def section(name: str, title: str, *children: Child) -> Element:
    return tag("section", tag("h2", title), children, id=name)


def note(*children: Child) -> Element:
    return tag("p.note", children)


def table(headings: Sequence[str], rows: Iterable[Sequence[Child]], words: int = 1) -> Element:
    """The first `words` columns are set as text, and the rest as numbers."""

    def line(kind: str, cells: Sequence[Child]) -> Element:
        return tag("tr", (tag(kind + ".n" * (i >= words), each) for i, each in enumerate(cells)))

    body = tag("tbody", (line("td", row) for row in rows))
    return tag("div.scroll", tag("table", tag("thead", line("th", headings)), body), tabindex=0)


def legend(entries: Iterable[tuple[str, Child]]) -> Element:
    """Each entry is the classes of a swatch, and its label."""
    return tag("ul.legend", (tag("li", tag(f"i.{look}"), label) for look, label in entries))


def sortable(text: str, value: float | None) -> Element:
    """A cell's text, with the number by which it sorts."""
    return tag("data", text, value="NaN" if value is None else f"{value:.9g}")


def script_data(data: Mapping[str, object], **attributes: object) -> Element:
    # Nothing is escaped inside a script element, so it must hold no "<" at all.
    encoded = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return tag("script", encoded, type="application/json", **attributes)


def chart(kind: str, description: str, data: Mapping[str, object]) -> Element:
    """A figure that `CHARTS[kind]` in the page's scripts draws from `data`."""
    return tag("figure", script_data(data), data_chart=kind, role="img", aria_label=description)


def time_series(
    description: str, unit: str, lines: dict[str, list[tuple[float, float] | None]]
) -> list[Element]:
    """Named lines of (seconds into the run, value), broken at each None, on the timeline's axis.

    The caller bounds the points.
    """
    series = [
        {"name": cut(name), "look": f"own{index % 4}", "points": points}
        for index, (name, points) in enumerate(lines.items())
    ]
    figure = chart("lines", description, {"unit": unit, "series": series})
    key = legend((f"line.{each['look']}", str(each["name"])) for each in series)
    return [figure, key] if len(series) > 1 else [figure]
