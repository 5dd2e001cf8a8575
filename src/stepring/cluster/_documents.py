"""A file to be written, and YAML as its readers need it."""

from typing import NamedTuple

import yaml


class Document(NamedTuple):
    path: str  # within the output directory
    purpose: str
    text: str
    secret: bool = False


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


class Quoted(str):
    """Users' text. Go's YAML takes some bare words for numbers that Python's does not: 1e3."""


_Dumper.add_representer(
    Quoted, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", str(text), '"')
)


def unexpanded(text: str) -> Quoted:
    """For the Collector and Grafana, which read `$NAME` as a variable even in quotes."""
    return Quoted(text.replace("$", "$$"))


def as_yaml(comment: str, *contents: object) -> str:
    heading = "".join(f"# {line}\n" for line in comment.splitlines())
    return heading + yaml.dump_all(contents, Dumper=_Dumper, sort_keys=False, width=1 << 16)
