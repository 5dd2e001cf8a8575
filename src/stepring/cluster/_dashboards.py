"""Grafana's dashboards, as the files that it provisions. docs/clusters.md describes them."""

import json
from collections.abc import Iterator

from stepring.cluster._dashboards_jobs import HEALTH, PERFORMANCE
from stepring.cluster._dashboards_nodes import NODES
from stepring.cluster._dashboards_panels import DATA_SOURCE, Dashboard, Json

DATA_SOURCE_UID = "stepring-prometheus"

_TAG = "stepring"
_COLUMNS = 24
_ON_TIME_RANGE_CHANGE = 2
_NATURAL_ORDER = 7


def dashboards() -> dict[str, str]:
    """JSON text, by file name."""
    return {
        f"stepring-{each.name}.json": json.dumps(_document(each), indent=2) + "\n"
        for each in (PERFORMANCE, HEALTH, NODES)
    }


def _document(dashboard: Dashboard) -> Json:
    others = {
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
    return {
        "uid": f"stepring-{dashboard.name}",
        "title": f"stepring: {dashboard.title}",
        "description": dashboard.description,
        "tags": [_TAG],
        "schemaVersion": 39,
        "graphTooltip": 1,  # one crosshair for all graphs
        "time": {"from": "now-3h", "to": "now"},
        "refresh": "1m",
        "links": [others],
        "annotations": {"list": []},
        "templating": {"list": list(_variables(dashboard))},
        "panels": [panel | {"id": n} for n, panel in enumerate(_laid_out(dashboard), 1)],
    }


def _variables(dashboard: Dashboard) -> Iterator[Json]:
    yield {
        "type": "datasource",
        "name": "datasource",
        "label": "Data source",
        "query": "prometheus",
        "current": {"text": DATA_SOURCE_UID, "value": DATA_SOURCE_UID},
    }
    # Without `allValue`, All would be a regular expression that lists every host.
    many = {
        "multi": True,
        "includeAll": True,
        "allValue": ".*",
        "current": {"text": "All", "value": "$__all"},
    }
    for name, query in dashboard.variables.items():
        yield {
            "type": "query",
            "name": name,
            "label": name.capitalize(),
            "datasource": DATA_SOURCE,
            "query": query,
            "refresh": _ON_TIME_RANGE_CHANGE,
            "sort": _NATURAL_ORDER,
            **(many if name == "host" else {}),
        }


def _laid_out(dashboard: Dashboard) -> Iterator[Json]:
    top = 0
    for title, lines in dashboard.sections.items():
        place = {"x": 0, "y": top, "w": _COLUMNS, "h": 1}
        yield {"type": "row", "title": title, "collapsed": False, "panels": [], "gridPos": place}
        top += 1
        for line in lines:
            height = max(panel.height for panel in line)
            for index, panel in enumerate(line):
                left, right = (_COLUMNS * edge // len(line) for edge in (index, index + 1))
                place = {"x": left, "y": top, "w": right - left, "h": height}
                yield panel.body | {"gridPos": place}
            top += height
