"""The options of `start()`: their values, and where each came from."""

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple, TypedDict

from stepring.config._destinations import Destination, endpoint_is_set, resolve_destinations
from stepring.config._parsers import PARSERS
from stepring.config._places import absolute

_CONFIG_VARIABLE = "STEPRING_CONFIG"
_MAX_CONFIG_BYTES = 1 << 20
_URLS = ("endpoint", "dcgm_url")

CODE = "code"
DEFAULT = "default"


class GivenOptions(TypedDict, total=False):
    """What `start()` takes. None is the same as leaving an option out."""

    run: str | None
    dir: str | os.PathLike[str] | None
    rank: int | None
    exporters: Sequence[str] | str | None
    endpoint: str | None
    protocol: Literal["grpc", "http/protobuf"] | None
    timeout: float | None
    insecure: bool | None
    flusher: Literal["process", "inline"] | None
    on_full: Literal["drop", "wait"] | None
    on_hang: Literal["report", "abort"] | None
    ring_mb: float | None
    shm_dir: str | os.PathLike[str] | None
    max_journal_mb: float | None
    shutdown_timeout: float | None
    metrics_port: int | None
    metrics_host: str | None
    metrics_textfile_dir: str | os.PathLike[str] | None
    rules: str | os.PathLike[str] | None
    sample_interval: float | None
    dcgm_url: str | None
    dcgm_counters: str | os.PathLike[str] | None
    device_timing: bool | None
    peak_flops: float | None
    collectives: bool | None
    pauses: bool | None
    stacks: bool | None
    to_logger: bool | None
    auto_instrument: bool | None
    disabled: bool | None


class Options(NamedTuple):
    run: str | None = None
    dir: str = "stepring-runs"
    rank: int | None = None
    exporters: tuple[str, ...] = ()
    endpoint: str | None = None
    protocol: str | None = None
    timeout: float | None = None
    insecure: bool | None = None
    flusher: str = "process"
    on_full: str = "drop"
    on_hang: str = "report"
    ring_mb: float = 4
    shm_dir: str = "/dev/shm"
    max_journal_mb: float = 2048
    shutdown_timeout: float = 5
    metrics_port: int | None = None
    metrics_host: str = "127.0.0.1"
    metrics_textfile_dir: str | None = None
    rules: str | None = None
    sample_interval: float = 1
    dcgm_url: str | None = None
    dcgm_counters: str | None = None
    device_timing: bool = False
    peak_flops: float | None = None
    collectives: bool = True
    pauses: bool = True
    stacks: bool = True
    to_logger: bool = False
    auto_instrument: bool = False
    disabled: bool = False


class Settings(NamedTuple):
    options: Options
    sources: Mapping[str, str]  # by option: CODE, DEFAULT, a variable's name, or a file's path
    destinations: dict[str, Destination]  # by OTLP signal; empty if nothing is to be sent


def require_prometheus() -> None:
    """Raise ImportError if the `prometheus` extra is missing. Imports nothing."""
    if "prometheus_client" not in sys.modules and find_spec("prometheus_client") is None:
        raise ImportError(
            "metrics for Prometheus need stepring's `prometheus` extra:"
            " pip install prometheus-client",
            name="prometheus_client",
        )


def _require_file(name: str, path: str, source: str, kind: str) -> None:
    """What is in the file is for the flusher to judge, since a trainer loads no parser."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise ValueError(
            f"stepring's option {name} (from {source}) names {path}, which is not"
            f" a readable file. Give a {kind} file that every node has, or leave the option out."
        )


def shown(name: str, value: object) -> str:
    """An option's value, fit for a message."""
    if name in _URLS and value is not None:
        return "an endpoint"  # it may hold a password
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def unknown_name(name: str, valid: Iterable[str]) -> str:
    """The second half of a message about a misspelt name."""
    import difflib

    valid = list(valid)
    nearest = difflib.get_close_matches(name.lower(), valid, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}The valid ones are {', '.join(valid)}."


def parse_option(name: str, value: object, where: str) -> object:
    try:
        return PARSERS[name](value)
    except ValueError as error:
        got = "" if name in _URLS else f", not {shown(name, value)}"
        raise ValueError(f"{where} {error}{got}") from None


def _parse_all(given: Mapping[str, object], unknown: str, where: str) -> dict[str, object]:
    """`unknown` and `where` begin the messages about a wrong name and a wrong value."""
    for name in given:
        if name not in PARSERS:
            raise ValueError(f"{unknown} {name!r}. {unknown_name(name, PARSERS)}")
    return {
        name: parse_option(name, value, f"{where} {name}")
        for name, value in given.items()
        if value is not None
    }


def check_options(given: Mapping[str, object]) -> dict[str, object]:
    """Options given in code, checked and put in their plain form."""
    return _parse_all(given, "stepring has no option", "stepring's option")


def read_json_object(path: str) -> dict[str, object]:
    """A settings file, as editors save it. Keys are made lower-case."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the settings file {path}: {error.strerror}") from None
    if len(data) > _MAX_CONFIG_BYTES:
        raise ValueError(f"{path} is over 1 MiB, which is too large for a settings file")
    try:
        content = json.loads(data, object_pairs_hook=_distinct_keys) if data.strip() else {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f'{path} must hold one JSON object, such as {{"exporters": ["otlp"]}}')
    return content


def _distinct_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    content: dict[str, object] = {}
    for key, value in pairs:
        first = content.setdefault(key.strip().lower(), value)
        if first is not value and first != value:
            raise ValueError(f"the key {key!r} comes twice; keep one")
    return content


def _from_file(path: str) -> dict[str, object]:
    return _parse_all(read_json_object(path), f"{path}: unknown key", f"{path}:")


def _otel_variable(option: str, environ: Mapping[str, str]) -> str | None:
    names = [f"OTEL_EXPORTER_OTLP_{signal}{option.upper()}" for signal in ("", "LOGS_")]
    return next((name for name in names if environ.get(name, "").strip()), None)


def resolve_settings(given: Mapping[str, object], environ: Mapping[str, str]) -> Settings:
    """Combine checked options from code with the environment, the settings file and defaults."""
    return complete(*read_options(given, environ), environ)


def read_options(
    given: Mapping[str, object], environ: Mapping[str, str]
) -> tuple[Options, dict[str, str]]:
    """Each option's value and source."""
    config_path = environ.get(_CONFIG_VARIABLE, "").strip()
    from_file = _from_file(config_path) if config_path else {}
    from_otel = {
        "endpoint": "OTEL_EXPORTER_OTLP_ENDPOINT" if endpoint_is_set(environ) else None,
        **{name: _otel_variable(name, environ) for name in ("protocol", "timeout", "insecure")},
    }

    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for name in PARSERS:
        variable = f"STEPRING_{name.upper()}"
        if name in given:
            values[name], sources[name] = given[name], CODE
        elif environ.get(variable, "").strip():
            values[name], sources[name] = parse_option(name, environ[variable], variable), variable
        elif otel_variable := from_otel.get(name):
            sources[name] = otel_variable  # resolve_destinations reads it
        elif name in from_file:
            values[name], sources[name] = from_file[name], config_path
        else:
            sources[name] = DEFAULT

    values.setdefault("dir", absolute(Options().dir))
    return Options(**values), sources


def complete(options: Options, sources: Mapping[str, str], environ: Mapping[str, str]) -> Settings:
    """Check what the options need of this machine, and work out where OTLP goes."""
    if sources["exporters"] == DEFAULT and sources["endpoint"] != DEFAULT:
        options = options._replace(exporters=("otlp",))
    if (options.metrics_port or options.metrics_textfile_dir) and not options.disabled:
        require_prometheus()
    for name, kind in (("rules", "YAML"), ("dcgm_counters", "CSV")):
        if (path := getattr(options, name)) is not None and not options.disabled:
            _require_file(name, path, sources[name], kind)
    sdk_disabled = environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if "otlp" not in options.exporters or options.disabled or sdk_disabled:
        return Settings(options, sources, {})
    destinations = resolve_destinations(
        options.endpoint,
        options.protocol,
        environ,
        timeout=options.timeout,
        insecure=options.insecure,
    )
    return Settings(options, sources, destinations)
