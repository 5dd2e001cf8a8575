"""Asks a real Prometheus what Grafana would ask it for a dashboard."""

import contextlib
import json
import math
import re
import subprocess
from pathlib import Path
from urllib.parse import urlencode

from stepring.cluster._dashboards import dashboards
from support.processes import require_program, wait_until
from support.servers import free_ports, listening
from support.serving import fetch

_FORM = {"Content-Type": "application/x-www-form-urlencoded"}


def documents():
    return {name[9:-5]: json.loads(text) for name, text in dashboards().items()}


def panels(document):
    return [panel for panel in document["panels"] if panel["type"] != "row"]


@contextlib.contextmanager
def prometheus(config, *flags, env=None):
    """The URL of a Prometheus, which may not be ready yet."""
    (port,) = free_ports(1)
    command = [
        *(require_program("prometheus"), f"--config.file={config}", "--log.level=error"),
        *(f"--web.listen-address=127.0.0.1:{port}", *flags),
    ]
    with subprocess.Popen(command, env=env) as server:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@contextlib.contextmanager
def storage(directory):
    """The URL of a Prometheus that scrapes nothing, and takes remote writes."""
    config = Path(directory, "storage.yml")
    config.write_text("{}")
    flags = (f"--storage.tsdb.path={directory}/data", "--web.enable-remote-write-receiver")
    with prometheus(config, *flags) as url:
        port = int(url.rpartition(":")[2])
        wait_until(lambda: listening(port) and fetch(f"{url}/-/ready")[0] == 200, 60)
        yield url


class Viewer:
    """A time range and a choice of variables. With no `hosts`, the choice is All."""

    def __init__(self, url, start, end, step, job="", hosts=()):
        self.url, self.span, self.step = url, {"start": start, "end": end}, step
        # Grafana's Prometheus data source escapes a single value for a string, and those of a
        # variable that allows many for a regular expression in a string.
        escaped = (re.sub(r"[$^*{}\[\]+?.()|\\]", r"\\\g<0>", host) for host in hosts)
        values = {
            "job": job,
            "host": f"({'|'.join(escaped)})" if hosts else ".*",
            "__range": f"{round(end - start)}s",
            "__rate_interval": f"{4 * step}s",
        }
        self._values = {name: value.replace("\\", "\\\\") for name, value in values.items()}

    def choices(self, variable):
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        found = self._ask("series", {"match[]": self._filled(series), **self.span})
        return sorted({each[label] for each in found})

    def lines(self, panel):
        """The values under each legend, less those that Grafana cannot draw."""
        lines = {}
        for target in panel["targets"]:
            for legend, values in self.series(target):
                assert legend not in lines, f"{panel['title']} has two lines named {legend}"
                lines[legend] = values
        return lines

    def series(self, target):
        query = {"query": self._filled(target["expr"])}
        if target["instant"]:
            found = self._ask("query", query | {"time": self.span["end"]})
        else:
            found = self._ask("query_range", query | self.span | {"step": self.step})
        named = []
        for each in found["result"]:
            numbers = (float(value) for _, value in each.get("values") or [each["value"]])
            if values := [number for number in numbers if math.isfinite(number)]:
                named.append((_legend(target["legendFormat"], each["metric"]), values))
        return named

    def _filled(self, query):
        return re.sub(r"\$([a-z_]+)", lambda match: self._values[match[1]], query)

    def _ask(self, route, form):
        status, _, body = fetch(f"{self.url}/api/v1/{route}", urlencode(form).encode(), **_FORM)
        assert status == 200, (body, form)
        return json.loads(body)["data"]


def _legend(template, labels):
    """A table's row is named by its labels. A legend must ask only for labels that are there."""
    if not template:
        return " ".join(value for _, value in sorted(labels.items()))
    return re.sub(r"\{\{(\w+)\}\}", lambda match: labels[match[1]], template)
