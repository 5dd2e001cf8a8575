"""The part of the configuration that a trainer hands to its flusher."""

import json
import os
from collections.abc import Mapping
from typing import NamedTuple

from stepring._ids import digest, stream_prefix
from stepring.config._config import Config
from stepring.config._destinations import Destination
from stepring.config._identity import Identity
from stepring.config._options import Options

# Not an argument, since it holds the export's headers and anyone can list a process's arguments.
FLUSHER_VARIABLE = "_STEPRING_FLUSHER"


class MetricsConfig(NamedTuple):
    host: str
    port: int | None
    textfile: str | None
    interval: float  # seconds between OTLP requests
    rules: str | None
    announce: bool  # whether findings go out as log records


class SamplingConfig(NamedTuple):
    interval: float
    dcgm_url: str | None
    dcgm_counters: str | None
    max_bytes: int


class FlusherConfig(NamedTuple):
    directory: str  # of its rings
    key: str
    run_path: str
    destinations: Mapping[str, Destination]
    linger: float  # how long to keep trying to export once the writers are gone
    metrics: MetricsConfig | None
    sampling: SamplingConfig | None  # only a helper samples: a trainer must load no GPU library
    aborts: bool = False  # a hung job. Only a helper does: it needs no rank's GIL.

    @property
    def warnings_path(self) -> str:
        """Where the flusher, which has no standard error, lists its problems, one a line."""
        return os.path.join(self.run_path, "export", f"{stream_prefix(self.key)}.metrics")

    @classmethod
    def from_json(cls, text: str) -> "FlusherConfig":
        config = cls(*json.loads(text))
        return config._replace(
            metrics=config.metrics and MetricsConfig(*config.metrics),
            sampling=config.sampling and SamplingConfig(*config.sampling),
        )


def sampling_config(options: Options) -> SamplingConfig | None:
    if not options.sample_interval:
        return None
    max_bytes = int(options.max_journal_mb * (1 << 20))
    return SamplingConfig(
        options.sample_interval, options.dcgm_url, options.dcgm_counters, max_bytes
    )


def metrics_config(config: Config, identity: Identity, *, shared: bool) -> MetricsConfig | None:
    """None if they have nowhere to go. `shared` is whether the flusher serves a whole node."""
    announce = config.hyperpod_ranks is None and "logs" in config.destinations
    options, sent = config.options, "metrics" in config.destinations
    if not (sent or announce or options.metrics_port or options.metrics_textfile_dir):
        return None
    if identity.child and not shared:  # its series would have the labels of its parent's
        return None
    textfile = None
    if options.metrics_textfile_dir is not None:
        # The same at each restart, or the node exporter would find each series twice.
        name = digest(identity.run, os.uname().nodename)[:16]
        name += "" if shared else f"-{identity.rank}"
        textfile = os.path.join(options.metrics_textfile_dir, f"stepring-{name}.prom")
    return MetricsConfig(
        host=options.metrics_host,
        port=options.metrics_port,
        textfile=textfile,
        interval=config.metrics_interval,
        rules=options.rules,
        announce=announce,
    )
