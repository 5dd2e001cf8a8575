"""The dashboards against Grafana 11.6's schema, as the classes of its foundation SDK give it."""

import enum
import functools
import itertools
import re
import types
import typing
from importlib import import_module
from pathlib import Path

import pytest
from grafana_foundation_sdk.cog.variants import Dataquery
from grafana_foundation_sdk.models import dashboard, prometheus, units

from support.dashboards import documents, panels

UNITS = {value for name, value in vars(units).items() if name[0].isupper()}
NAMES = ("performance", "health", "nodes")


@functools.cache
def fields(model):
    """Types by JSON key."""
    return {
        re.sub(r"_(.)", lambda match: match[1].upper(), name.removesuffix("_val")): kind
        for name, kind in typing.get_type_hints(model).items()
    }


def faults(value, kind, at="", partial=False):
    """The SDK's own reader checks nothing. With `partial`, keys may be left to their defaults."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        tries = [(faults(value, part, at, partial), part is type(None)) for part in parts]
        return min(tries, key=lambda each: (bool(each[0]), each[1], len(each[0])))[0]
    if origin is list and isinstance(value, list):
        return [f for n, v in enumerate(value) for f in faults(v, parts[0], f"{at}[{n}]", partial)]
    if origin is typing.Literal:
        fits = value in parts
    elif origin or kind in (str, bool, int, type(None)):
        fits = type(value) is (origin or kind)
    elif kind in (float, object):
        fits = kind is object or type(value) in (int, float)
    elif issubclass(kind, enum.Enum):
        fits = value in [member.value for member in kind]
    elif isinstance(value, dict):
        return faults_of_object(value, kind, at, partial)
    else:
        fits = False
    return [] if fits else [f"{at}: {value!r} is not allowed"]


def faults_of_object(value, model, at, partial):
    known = fields(prometheus.Dataquery if model is Dataquery else model)
    found = [f"{at}: unknown key {key}" for key in value.keys() - known.keys()]
    for key, kind in known.items():
        if key in value:
            found += faults(value[key], kind, f"{at}.{key}", partial)
        elif not partial and type(None) not in typing.get_args(kind):
            found.append(f"{at}: no {key}")
    return found


def faults_of_panel(panel):
    """What the schema leaves to each kind of panel, and to each setting."""
    at, defaults = panel["title"], panel["fieldConfig"]["defaults"]
    try:
        plugin = import_module(f"grafana_foundation_sdk.models.{panel['type']}")
    except ImportError:
        return [f"{at}: unknown type {panel['type']}"]
    found = faults(panel["options"], plugin.Options, at, partial=True)
    if "custom" in defaults:
        found += faults(defaults["custom"], plugin.FieldConfig, at, partial=True)
    overridden = [
        {each["id"]: each["value"]}
        for override in panel["fieldConfig"]["overrides"]
        for each in override["properties"]
    ]
    for settings in (defaults, *overridden):
        found += faults(settings, dashboard.FieldConfig, at)
        if settings.get("unit", "none") not in UNITS:
            found.append(f"{at}: unknown unit {settings['unit']}")
    return found


def faults_of_dashboard(document):
    own = (fault for panel in panels(document) for fault in faults_of_panel(panel))
    return [*faults(document, dashboard.Dashboard), *own]


@pytest.mark.parametrize("name", NAMES)
def test_a_dashboard_fits_the_schema(name):
    assert faults_of_dashboard(documents()[name]) == []


@pytest.mark.parametrize(
    ("path", "value", "said"),
    [
        ("schemaVersion", "39", ".schemaVersion: '39' is not allowed"),
        ("templating.list.1.type", "querry", "'querry' is not allowed"),
        ("templating.list.1.refresh", 9, "9 is not allowed"),
        ("panels.1.type", "statt", "unknown type statt"),
        ("panels.1.gridPos", {"x": 0, "y": 0, "w": 1}, "no h"),
        ("panels.1.targets.0", {"refId": "A", "exp": "up"}, "unknown key exp"),
        ("panels.1.options.colorMode", "loud", "'loud' is not allowed"),
        ("panels.1.fieldConfig.defaults.unit", "seconds", "unknown unit seconds"),
        ("panels.8.fieldConfig.defaults.custom.lineWidht", 1, "unknown key lineWidht"),
    ],
)
def test_a_broken_dashboard_does_not(path, value, said):
    document = documents()["performance"]
    *way, last = (int(part) if part.isdigit() else part for part in path.split("."))
    functools.reduce(lambda inside, part: inside[part], way, document)[last] = value
    assert said in "\n".join(faults_of_dashboard(document))


@pytest.mark.parametrize("name", NAMES)
def test_panels_fill_the_grid_without_overlapping(name):
    places = [panel["gridPos"] for panel in documents()[name]["panels"]]
    cells = [
        cell
        for at in places
        for cell in itertools.product(
            range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"])
        )
    ]
    height = places[-1]["y"] + places[-1]["h"]
    assert sorted(cells) == list(itertools.product(range(24), range(height)))


@pytest.mark.parametrize("name", NAMES)
def test_panels_use_only_variables_that_the_dashboard_has_and_use_them_all(name):
    document = documents()[name]
    used = set(re.findall(r"\$\{?([a-z]\w*)", str(document["panels"])))
    assert used == {variable["name"] for variable in document["templating"]["list"]}


def test_the_manual_lists_every_dashboard_and_row():
    manual = (Path(__file__).parents[2] / "docs/clusters.md").read_text()
    for document in documents().values():
        assert f"`{document['uid']}.json`" in manual
        for row in (panel for panel in document["panels"] if panel["type"] == "row"):
            assert f"| {row['title']} |" in manual
