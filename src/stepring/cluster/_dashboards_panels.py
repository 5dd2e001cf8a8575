"""The four kinds of panel that the dashboards use, in Grafana's JSON."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Json = dict[str, Any]
Levels = Mapping[float | None, str]  # the colour from each value up; None is the lowest

DATA_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
PLAIN: Levels = {None: "text"}
ANY_IS_BAD: Levels = {None: "green", 1: "red"}
ANY_IS_ODD: Levels = {None: "green", 1: "orange"}

_LAST = {"calcs": ["lastNotNull"], "fields": "", "values": False}
_NO_DATA = {  # which would otherwise take the colour of the lowest level, and so might look well
    "type": "special",
    "options": {"match": "null+nan", "result": {"text": "no data", "color": "text"}},
}


class Panel(NamedTuple):
    height: int
    body: Json


class Dashboard(NamedTuple):
    name: str
    title: str
    description: str
    variables: dict[str, str]  # the query of `job`, `host` or both
    sections: dict[str, list[list[Panel]]]  # lines of panels, which share the width equally


def stat(
    title: str, unit: str, about: str, query: str, levels: Levels = PLAIN, *, now: bool = False
) -> Panel:
    """The last value in the time range, which outlasts the job; or, with `now`, at its end."""
    options = {
        "reduceOptions": _LAST,
        "graphMode": "none",
        "colorMode": "value",
        "textMode": "value",
    }
    field = {"unit": unit, "mappings": [_NO_DATA], **_coloured(levels)}
    return Panel(4, _body("stat", title, about, _targets({title: query}, now), options, field))


def graph(
    title: str,
    unit: str,
    about: str,
    queries: Mapping[str, str],
    levels: Levels | None = None,
    *,
    stacked: bool = False,
    colours: Mapping[str, str] | None = None,
) -> Panel:
    """`queries` are by legend. `levels` are drawn as dashed lines."""
    options = {
        "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []},
        "tooltip": {"mode": "multi", "sort": "desc"},
    }
    custom: Json = {
        "fillOpacity": 70 if stacked else 0,
        "lineWidth": 0 if stacked else 2,
        "stacking": {"mode": "normal" if stacked else "none"},
        "showPoints": "never",
        "spanNulls": False,  # a job that is down leaves a gap
        "axisSoftMin": 0,
    }
    field: Json = {"unit": unit, "color": {"mode": "palette-classic"}, "custom": custom}
    if levels:
        field["thresholds"] = _coloured(levels)["thresholds"]
        custom["thresholdsStyle"] = {"mode": "dashed"}
    body = _body("timeseries", title, about, _targets(queries, False), options, field)
    body["fieldConfig"]["overrides"] = _fixed(colours or {})
    return Panel(8, body)


def bars(title: str, unit: str, about: str, query: str, by: str, colours: dict[str, str]) -> Panel:
    """The last value in the time range, for each value of the label `by`."""
    options = {"reduceOptions": _LAST, "orientation": "horizontal", "displayMode": "basic"}
    targets = _targets({"{{" + by + "}}": query}, False)
    body = _body("bargauge", title, about, targets, options, {"unit": unit, "min": 0})
    body["fieldConfig"]["overrides"] = _fixed(colours)
    return Panel(10, body)


def table(title: str, unit: str, about: str, query: str, column: str, empty: str) -> Panel:
    """A row for each series at the end of the time range, the greatest first."""
    targets = [each | {"format": "table"} for each in _targets({"": query}, True)]
    options = {"showHeader": True, "sortBy": [{"displayName": column, "desc": True}]}
    body = _body("table", title, about, targets, options, {})
    # As a default, the unit would be put on labels that look like numbers, such as a rank.
    body["fieldConfig"]["overrides"] = [_override("byType", "number", "unit", unit)]
    body["description"] += f" Empty if {empty}."
    columns = {"excludeByName": {"Time": True}, "renameByName": {"Value": column}}
    body["transformations"] = [{"id": "organize", "options": columns}]
    return Panel(8, body)


def _body(
    kind: str, title: str, about: str, targets: list[Json], options: Json, field: Json
) -> Json:
    return {
        "type": kind,
        "title": title,
        "description": about,
        "datasource": DATA_SOURCE,
        "targets": targets,
        "options": options,
        "fieldConfig": {"defaults": field, "overrides": []},
    }


def _targets(queries: Mapping[str, str], instant: bool) -> list[Json]:
    return [
        {
            "refId": chr(ord("A") + index),
            "datasource": DATA_SOURCE,
            "editorMode": "code",
            "expr": query,
            "legendFormat": legend,
            "instant": instant,
            "range": not instant,
        }
        for index, (legend, query) in enumerate(queries.items())
    ]


def _coloured(levels: Levels) -> Json:
    steps = [{"value": value, "color": colour} for value, colour in levels.items()]
    return {"color": {"mode": "thresholds"}, "thresholds": {"mode": "absolute", "steps": steps}}


def _fixed(colours: Mapping[str, str]) -> list[Json]:
    return [
        _override("byName", name, "color", {"mode": "fixed", "fixedColor": colour})
        for name, colour in colours.items()
    ]


def _override(matcher: str, matched: str, setting: str, value: object) -> Json:
    return {
        "matcher": {"id": matcher, "options": matched},
        "properties": [{"id": setting, "value": value}],
    }
