"""The four kinds of panel that the dashboards use."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

Thresholds = Mapping[float | None, str]  # the colour from each value up; None is the lowest

DATA_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
PLAIN: Thresholds = {None: "text"}
ANY_IS_BAD: Thresholds = {None: "green", 1: "red"}
ANY_IS_ODD: Thresholds = {None: "green", 1: "orange"}

_LAST = {"reduceOptions": {"calcs": ["lastNotNull"], "fields": "", "values": False}}
_NO_DATA = {  # which would otherwise take the colour of the lowest level, and so might look well
    "type": "special",
    "options": {"match": "null+nan", "result": {"text": "no data", "color": "text"}},
}


class _Override(NamedTuple):
    matcher: str
    matched: str
    setting: str
    value: str | dict[str, str]


class Panel(NamedTuple):
    kind: str
    height: int
    title: str
    about: str
    queries: Mapping[str, str]  # by legend
    options: Mapping[str, object]
    defaults: Mapping[str, object]  # of its fields
    overrides: Sequence[_Override] = ()
    thresholds: Thresholds | None = None
    instant: bool = False
    column: str | None = None  # the heading of a table's values

    def to_json(self) -> dict[str, object]:
        """As Grafana has it, but for its id and place."""
        target = {"datasource": DATA_SOURCE, "editorMode": "code"}
        target |= {"format": "table"} if self.column else {}
        targets = [
            {"refId": chr(ord("A") + index), "expr": query, "legendFormat": legend, **target}
            | {"instant": self.instant, "range": not self.instant}
            for index, (legend, query) in enumerate(self.queries.items())
        ]
        defaults = dict(self.defaults)
        if self.thresholds:
            steps = [{"value": value, "color": colour} for value, colour in self.thresholds.items()]
            defaults["thresholds"] = {"mode": "absolute", "steps": steps}
        overrides = [
            {
                "matcher": {"id": each.matcher, "options": each.matched},
                "properties": [{"id": each.setting, "value": each.value}],
            }
            for each in self.overrides
        ]
        columns = {"excludeByName": {"Time": True}, "renameByName": {"Value": self.column}}
        return {
            "type": self.kind,
            "title": self.title,
            "description": self.about,
            "datasource": DATA_SOURCE,
            "targets": targets,
            "options": self.options,
            "fieldConfig": {"defaults": defaults, "overrides": overrides},
        } | ({"transformations": [{"id": "organize", "options": columns}]} if self.column else {})


class Dashboard(NamedTuple):
    name: str
    title: str
    description: str
    variables: dict[str, str]  # the query of `job`, `host` or both
    sections: dict[str, list[list[Panel]]]  # lines of panels, which share the width equally


def stat(
    title: str, unit: str, about: str, query: str, levels: Thresholds = PLAIN, *, now: bool = False
) -> Panel:
    """The last value in the time range, which outlasts the job; or, with `now`, at its end."""
    options = {**_LAST, "graphMode": "none", "colorMode": "value", "textMode": "value"}
    defaults = {"unit": unit, "mappings": [_NO_DATA], "color": {"mode": "thresholds"}}
    return Panel("stat", 4, title, about, {title: query}, options, defaults, (), levels, now)


def graph(
    title: str,
    unit: str,
    about: str,
    queries: Mapping[str, str],
    levels: Thresholds | None = None,
    *,
    stacked: bool = False,
    colours: Mapping[str, str] | None = None,
) -> Panel:
    """`queries` are by legend. `levels` are drawn as dashed lines."""
    options = {
        "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []},
        "tooltip": {"mode": "multi", "sort": "desc"},
    }
    custom = {
        "fillOpacity": 70 if stacked else 0,
        "lineWidth": 0 if stacked else 2,
        "stacking": {"mode": "normal" if stacked else "none"},
        "showPoints": "never",
        "spanNulls": False,  # a job that is down leaves a gap
        "axisSoftMin": 0,
    }
    if levels:
        custom["thresholdsStyle"] = {"mode": "dashed"}
    defaults = {"unit": unit, "color": {"mode": "palette-classic"}, "custom": custom}
    return Panel("timeseries", 8, title, about, queries, options, defaults, _fixed(colours), levels)


def bars(title: str, unit: str, about: str, query: str, by: str, colours: dict[str, str]) -> Panel:
    """The last value in the time range, for each value of the label `by`."""
    options = {**_LAST, "orientation": "horizontal", "displayMode": "basic"}
    queries, defaults = {"{{" + by + "}}": query}, {"unit": unit, "min": 0}
    return Panel("bargauge", 10, title, about, queries, options, defaults, _fixed(colours))


def table(title: str, unit: str, about: str, query: str, column: str, empty: str) -> Panel:
    """A row for each series at the end of the time range, the greatest first."""
    options = {"showHeader": True, "sortBy": [{"displayName": column, "desc": True}]}
    # As a default, the unit would be put on labels that look like numbers, such as a rank.
    units = [_Override("byType", "number", "unit", unit)]
    panel = Panel("table", 8, title, f"{about} Empty if {empty}.", {"": query}, options, {}, units)
    return panel._replace(instant=True, column=column)


def _fixed(colours: Mapping[str, str] | None) -> list[_Override]:
    return [
        _Override("byName", name, "color", {"mode": "fixed", "fixedColor": colour})
        for name, colour in (colours or {}).items()
    ]
