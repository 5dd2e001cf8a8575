"""Turns the SDK's configuration into a recorder's options, and opens a recorder with them."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from stepring._warn import warn_once
from stepring.config import (
    DEFAULT,
    HYPERPOD_RANKS,
    check_options,
    read_options,
    require_transport,
    resolve_settings,
)
from stepring.hyperpod._config import Config, FrameworkType, boolean, from_code, from_file
from stepring.recording import (
    Attachment,
    Recorder,
    make_way_for_hyperpod,
    start_for_framework,
)

AUTO_VARIABLE = "HYPERPOD_OBSERVABILITY_AUTO_INSTRUMENT"

_VARIABLES = {"auto_instrument": AUTO_VARIABLE, "all_ranks": "STEPRING_HYPERPOD_ALL_RANKS"}
_DEFAULT_OPTIONS = {
    "exporters": ["stdout"],
    "endpoint": "hyperpod-otel-collector.hyperpod-observability:4317",
    "protocol": "grpc",
    "timeout": None,
    "insecure": True,
}
# Only logs are sent, so these must not hide the file's values or the defaults.
_OTHER_SIGNALS = ("OTEL_EXPORTER_OTLP_TRACES_", "OTEL_EXPORTER_OTLP_METRICS_")


class Setup(NamedTuple):
    """A whole configuration. It survives pickle and JSON."""

    options: Mapping[str, Any]  # of `stepring.start()`, but for those that the environment gives
    frameworks: list[str]
    auto_instrument: bool
    all_ranks: bool


def resolve(config: Config | None) -> Setup:
    """Code, then the environment, then the file, then the defaults. It starts nothing."""
    code, file = from_code(config), from_file()
    environ = {key: text for key, text in os.environ.items() if not key.startswith(_OTHER_SIGNALS)}
    variables = {
        key: boolean(environ[name], name)
        for key, name in _VARIABLES.items()
        if key not in code and environ.get(name, "").strip()
    }

    options = {key: code[key] for key in _DEFAULT_OPTIONS if key in code}
    _, sources = read_options(check_options(options), environ)
    own_file = environ.get("STEPRING_CONFIG", "").strip()
    for key, default in _DEFAULT_OPTIONS.items():
        if key in file and sources[key] in (DEFAULT, own_file):
            options[key] = file[key]
        elif sources[key] == DEFAULT and default is not None:
            options[key] = default
    if options.get("exporters") == []:
        options["exporters"] = _DEFAULT_OPTIONS["exporters"]
    require_transport(resolve_settings(check_options(options), environ).destinations)

    values: dict[str, Any] = file | variables | code
    return Setup(
        options,
        values.get("frameworks", [each.value for each in FrameworkType]),
        values.get("auto_instrument", False),
        values.get("all_ranks", False),
    )


def start(setup: Setup) -> Recorder:
    if _joins_another_format():
        return start_for_framework({})
    return start_for_framework(setup.options, resource=_about(setup))


class HyperPodAttachment(Attachment):
    """Gives an adapter's recorder the SDK's configuration and wire format."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.options)
        self._setup = setup

    def _start(self, rank: int | None, **known: Any) -> Recorder:
        if _joins_another_format():
            return start_for_framework({}, rank=rank)
        known["resource"] = {**(known.get("resource") or {}), **_about(self._setup)}
        return super()._start(rank, **known)


def _about(setup: Setup) -> Mapping[str, str]:
    """What csrc/otlp/hyperpod.cpp looks for."""
    about = {HYPERPOD_RANKS: "all" if setup.all_ranks else "first"}
    if job := os.environ.get("JOB_NAME", "").strip():
        about[".hyperpod.job_name"] = os.fsencode(job).decode(errors="replace")[:512]
    return about


def _joins_another_format() -> bool:
    if make_way_for_hyperpod():
        return False
    warn_once(
        "hyperpod",
        "a recorder is already open, so the HyperPod configuration and wire format are not used."
        " Create a stepring.hyperpod.ManualInstrumentor before anything else starts one.",
    )
    return True
