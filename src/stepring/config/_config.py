"""All that a recorder is configured with, read once as it opens, and what its children inherit."""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from stepring._ids import process_fingerprint
from stepring._warn import warn_once
from stepring.config._destinations import (
    DEFAULT_INTERVAL_S,
    Destination,
    export_interval,
    require_transport,
    resource_attributes,
)
from stepring.config._identity import (
    PARENT_VARIABLE,
    Identity,
    Parent,
    identify,
    rank_marks,
    read_parent,
    safe_run_name,
)
from stepring.config._options import CODE, Options, check_options, complete, read_options

LAUNCHED_VARIABLE = "_STEPRING_LAUNCHED"  # by `stepring run`: its clock, its pid and the time
# In a process's About, this asks for HyperPod's wire format, from the "first" rank or from "all".
HYPERPOD_RANKS = ".hyperpod.ranks"

# These keys of a resource choose the wire format. The rest are true of one process only.
_INHERITED = ".hyperpod."
_MAX_RESOURCE_BYTES = 16 << 10


class Config(NamedTuple):
    identity: Identity
    options: Options
    sources: Mapping[str, str] = {}  # as in `Settings`
    destinations: Mapping[str, Destination] = {}
    resource: Mapping[str, str] = {}  # the user's and the adapter's attributes of the process
    hyperpod_ranks: str | None = None  # None for stepring's own wire format
    metrics_interval: float = DEFAULT_INTERVAL_S
    launched: bool = False  # by `stepring run`
    parent_variable: str | None = None  # as this process inherited it


def configure(
    given: Mapping[str, object],
    *,
    rank: int | None = None,
    run: str | None = None,
    token: str | None = None,
    resource: Mapping[str, str] | None = None,
) -> Config:
    """`given` are checked options from code, and the rest is what a framework knows.

    `run` is its own name for the job, which yields to the option alone; `token` is a name for want
    of any other. `resource` adds to the process's attributes.
    """
    environ = os.environ
    options, sources = read_options(given, environ)
    if run and options.run is None:
        options, sources["run"] = options._replace(run=safe_run_name(run)), CODE
    parent, added = read_parent(environ), dict(resource or {})
    identity = identify(options, sources, parent, rank, token)
    if parent is not None and identity.parent is not None:
        told: Mapping[str, Any] = check_options(parent.options)
        inherited = {name: value for name, value in told.items() if sources[name] != CODE}
        options = options._replace(**inherited)
        sources |= dict.fromkeys(inherited, CODE)
        added = {**parent.resource, **added}
    options, _, destinations = complete(options, sources, environ)
    require_transport(destinations)
    if HYPERPOD_RANKS in added:
        destinations = {signal: to for signal, to in destinations.items() if signal == "logs"}
    return Config(
        identity,
        options,
        sources,
        destinations,
        added if options.disabled else _users_attributes(environ) | added,
        added.get(HYPERPOD_RANKS),
        export_interval(environ) if "metrics" in destinations else DEFAULT_INTERVAL_S,
        LAUNCHED_VARIABLE in environ,
        environ.get(PARENT_VARIABLE),
    )


def _users_attributes(environ: Mapping[str, str]) -> dict[str, str]:
    attributes = resource_attributes(environ)
    if len(ascii(attributes)) > _MAX_RESOURCE_BYTES:
        warn_once("resource", "ignoring OTEL_RESOURCE_ATTRIBUTES: it is over 16 KiB")
        return {}
    return {key: value for key, value in attributes.items() if not key.startswith("stepring.")}


def announce(config: Config, identity: Identity, process: str) -> None:
    """Tell the processes that this one starts which run and rank they come from."""
    options = config.options._asdict()
    parent = Parent(
        identity.run,
        config.options.dir,
        identity.path,
        identity.rank,
        process,
        rank_marks(os.environ),
        process_fingerprint(os.getpid()),
        {key: options[key] for key in options if config.sources[key] == CODE and key != "rank"},
        {key: value for key, value in config.resource.items() if key.startswith(_INHERITED)},
    )
    os.environ[PARENT_VARIABLE] = json.dumps(parent._asdict())


def withdraw(config: Config) -> None:
    """Undo `announce`, back to what this process inherited."""
    if config.parent_variable is None:
        os.environ.pop(PARENT_VARIABLE, None)
    else:
        os.environ[PARENT_VARIABLE] = config.parent_variable
