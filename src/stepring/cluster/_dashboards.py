"""Grafana's dashboards, as the files that it provisions. docs/clusters.md describes them."""

import json
from collections.abc import Iterator

from stepring.cluster._dashboards_jobs import HEALTH, PERFORMANCE
from stepring.cluster._dashboards_nodes import NODES
from stepring.cluster._dashboards_panels import DATA_SOURCE, Dashboard, Panel

DATA_SOURCE_UID = "stepring-prometheus"

_TAG = "stepring"
_COLUMNS = 24
_ROW = {"type": "row", "collapsed": False, "panels": []}
_LINK_TO_THE_OTHERS = {
    "type": "dashboards",
    "title": _TAG,
    "tags": [_TAG],
    "icon": "dashboard",
    "tooltip": "",
    "asDropdown": False,
    "targetBlank": False,
    "includeVars": True,
    "keepTime": True,
}
_SOURCE_VARIABLE = {
    "type": "datasource",
    "name": "datasource",
    "label": "Data source",
    "query": "prometheus",
    "current": {"text": DATA_SOURCE_UID, "value": DATA_SOURCE_UID},
}
# It is refreshed when the time range changes, and sorted in natural order.
_QUERY_VARIABLE = {"type": "query", "datasource": DATA_SOURCE, "refresh": 2, "sort": 7}
_MANY_VALUES = {
    "multi": True,
    "includeAll": True,
    "allValue": ".*",  # or All would be a regular expression that lists every host
    "current": {"text": "All", "value": "$__all"},
}


def dashboards() -> dict[str, str]:
    """JSON text, by file name."""
    return {f"stepring-{each.name}.json": _as_json(each) for each in (PERFORMANCE, HEALTH, NODES)}


def _as_json(dashboard: Dashboard) -> str:
    variables = [
        {"name": name, "label": name.capitalize(), "query": query, **_QUERY_VARIABLE}
        | (_MANY_VALUES if name == "host" else {})
        for name, query in dashboard.variables.items()
    ]
    panels = [
        (part.to_json() if isinstance(part, Panel) else {"title": part, **_ROW})
        | {"gridPos": place, "id": number}
        for number, (part, place) in enumerate(_laid_out(dashboard), 1)
    ]
    document = {
        "uid": f"stepring-{dashboard.name}",
        "title": f"stepring: {dashboard.title}",
        "description": dashboard.description,
        "tags": [_TAG],
        "schemaVersion": 39,
        "graphTooltip": 1,  # one crosshair for all graphs
        "time": {"from": "now-3h", "to": "now"},
        "refresh": "1m",
        "links": [_LINK_TO_THE_OTHERS],
        "annotations": {"list": []},
        "templating": {"list": [_SOURCE_VARIABLE, *variables]},
        "panels": panels,
    }
    return json.dumps(document, indent=2) + "\n"


def _laid_out(dashboard: Dashboard) -> Iterator[tuple[Panel | str, dict[str, int]]]:
    """Each section's title and each panel, with its place on the grid."""
    top = 0
    for title, lines in dashboard.sections.items():
        yield title, {"x": 0, "y": top, "w": _COLUMNS, "h": 1}
        top += 1
        for line in lines:
            height = max(panel.height for panel in line)
            for index, panel in enumerate(line):
                left, right = (_COLUMNS * edge // len(line) for edge in (index, index + 1))
                yield panel, {"x": left, "y": top, "w": right - left, "h": height}
            top += height
