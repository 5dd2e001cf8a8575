"""`stepring runs`."""

import json
from pathlib import Path

from rich.console import Console

from stepring._words import plain
from stepring.cli._progress import reading_bar
from stepring.fleet import Fleet, survey
from stepring.views import render_fleet


def print_runs(
    directory: Path | None,
    rules: Path | None,
    window: str | None,
    *,
    as_json: bool,
    html: Path | None,
) -> None:
    with reading_bar():
        fleet = survey(directory, rules=rules, window=window)
    if html is not None:
        from stepring.views.html.fleet import write_fleet_html

        write_fleet_html(fleet, html)
    if as_json:
        print(_as_json(fleet))
    else:
        Console(highlight=False).print(render_fleet(fleet), crop=False)
        if html is not None:
            print(plain(f"The page is in {html}."))


def _as_json(fleet: Fleet) -> str:
    """A line for each run and host. With `indent`, Python's encoder is many times slower."""

    def encoded(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
        return json.dumps(value)

    pairs = (f'  "{key}": {encoded(value)}' for key, value in fleet.to_json().items())
    return "{\n" + ",\n".join(pairs) + "\n}"
