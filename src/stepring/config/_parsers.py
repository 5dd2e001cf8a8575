"""What each option may be. A parser gives the plain form, or raises ValueError("must be ...")."""

import contextlib
import math
import operator
import os
from collections.abc import Callable
from typing import Any

from stepring.config._destinations import parse_url
from stepring.config._places import absolute

MAX_RUN_NAME_BYTES = 200


def _choice(*valid: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if isinstance(value, str) and value.strip().lower() in valid:
            return value.strip().lower()
        raise ValueError("must be " + " or ".join(map(repr, valid)))

    return parse


def _number(least: float, most: float) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not least <= number <= most:
            raise ValueError(f"must be a number from {least:,} to {most:,}")
        return number

    return parse


def parse_rank(value: Any) -> int:
    try:
        rank = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        rank = -1
    if isinstance(value, bool) or not 0 <= rank < 1 << 31:
        raise ValueError("must be a whole number from 0 to 2,147,483,647")
    return rank


def parse_boolean(value: object) -> bool:
    if isinstance(value, str | int):
        word = str(value).strip().lower()
        if word in ("true", "1", "yes", "on", "false", "0", "no", "off"):
            return word in ("true", "1", "yes", "on")
    raise ValueError("must be true or false")


def _path(value: object, of: str = "a directory") -> str:
    if isinstance(value, str | os.PathLike) and (text := os.fsdecode(value)) and "\0" not in text:
        return absolute(os.path.expanduser(text))
    raise ValueError(f"must be the path of {of}")


def _run_name(value: object) -> str:
    if (
        isinstance(value, str)
        and value.isprintable()
        and value.strip() not in ("", ".", "..")
        and "/" not in value
        and len(value.encode()) <= MAX_RUN_NAME_BYTES
    ):
        return value
    raise ValueError(
        f"must be a directory's name: printable text of up to {MAX_RUN_NAME_BYTES} bytes, with no"
        " '/' (the `dir` option says where it goes)"
    )


def _exporters(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        value = [name for name in value.split(",") if name.strip().lower() not in ("", "none")]
    if isinstance(value, list | tuple | set | frozenset):
        names = {name.strip().lower() if isinstance(name, str) else "" for name in value}
        if names <= {"otlp", "stdout"}:
            return tuple(sorted(names))
    raise ValueError("must be a list of 'otlp' and 'stdout', which may be empty")


def _endpoint(value: object) -> str:
    parse_url(value)
    return str(value).strip()


def _port(value: Any) -> int:
    with contextlib.suppress(ValueError):
        if 0 < (port := parse_rank(value)) < 1 << 16:
            return port
    raise ValueError("must be a whole number from 1 to 65,535")


def _address(value: object) -> str:
    import ipaddress

    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return str(ipaddress.ip_address(value.strip().replace("localhost", "127.0.0.1")))
    raise ValueError("must be an IP address of this machine, or 0.0.0.0 for all of them")


def _sample_interval(value: object) -> float:
    with contextlib.suppress(ValueError):
        if not 0 < (seconds := _number(0, 3600)(value)) < 0.05:
            return seconds
    raise ValueError("must be a number of seconds from 0.05 to 3,600, or 0 for no samples")


def _peak_flops(value: object) -> float:
    with contextlib.suppress(ValueError):
        return _number(1, 1e30)(value)
    raise ValueError("must be one device's floating-point operations a second, such as 989e12")


def _exporter_url(value: object) -> str:
    from urllib.parse import urlsplit

    if isinstance(value, str) and (text := value.strip()).isprintable() and " " not in text:
        with contextlib.suppress(ValueError):
            url = urlsplit(text if "://" in text else f"http://{text}")
            if url.scheme in ("http", "https") and url.hostname and url.port != 0:
                return url._replace(path=url.path if url.path.strip("/") else "/metrics").geturl()
    raise ValueError("must be an HTTP URL, such as http://localhost:9400/metrics")


PARSERS: dict[str, Callable[[Any], object]] = {
    "run": _run_name,
    "dir": _path,
    "rank": parse_rank,
    "exporters": _exporters,
    "endpoint": _endpoint,
    "protocol": _choice("grpc", "http/protobuf"),
    "timeout": _number(0, 86_400),
    "insecure": parse_boolean,
    "flusher": _choice("process", "inline"),
    "on_full": _choice("drop", "wait"),
    "on_hang": _choice("report", "abort"),
    "ring_mb": _number(1, 1024),
    "shm_dir": _path,
    "max_journal_mb": _number(1, 1 << 30),
    "shutdown_timeout": _number(0, 86_400),
    "metrics_port": _port,
    "metrics_host": _address,
    "metrics_textfile_dir": _path,
    "rules": lambda value: _path(value, "a YAML file"),
    "sample_interval": _sample_interval,
    "dcgm_url": _exporter_url,
    "dcgm_counters": lambda value: _path(value, "a CSV file"),
    "device_timing": parse_boolean,
    "peak_flops": _peak_flops,
    "collectives": parse_boolean,
    "pauses": parse_boolean,
    "stacks": parse_boolean,
    "to_logger": parse_boolean,
    "auto_instrument": parse_boolean,
    "disabled": parse_boolean,
}
