"""Where OTLP goes: arguments and the standard `OTEL_*` variables, resolved for each signal.

Headers and endpoints can hold secrets, so no message here quotes either.
"""

import math
import os
import re
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypedDict, TypeVar

from stepring._warn import warn_once

if TYPE_CHECKING:  # urllib is slow to import, and most trainers are given no endpoint
    from urllib.parse import SplitResult

SIGNALS = ("logs", "traces", "metrics")
PROTOCOLS = ("grpc", "http/protobuf")
DEFAULT_INTERVAL_S = 60.0

_PREFIX = "OTEL_EXPORTER_OTLP_"
_GRPC_PORT = 4317
_HTTP_PORT = 4318
_DEFAULT_TIMEOUT_S = 10.0
_LONGEST_TIMEOUT_S = 86_400.0  # sockets and gRPC deadlines overflow on huge values
_LEAST_TIMEOUT_MS = 100
# The transports set these themselves, and a second value would break every request.
_RESERVED_HEADER = r"content-(type|length|encoding)|transfer-encoding|connection|te|grpc-.*"

_T = TypeVar("_T")


class Destination(TypedDict):
    """All that is needed to send one signal. It holds secrets: see `describe_endpoint`."""

    url: str  # http:// or https://, without credentials; over HTTP, the very URL to post to
    protocol: str
    headers: dict[str, str]  # lower-case names
    timeout: float | None  # seconds a request; None is no limit
    compression: str  # "gzip" or "none"
    certificate: str | None  # absolute paths of PEM files
    client_certificate: str | None
    client_key: str | None


def resolve_destinations(
    endpoint: str | None,
    protocol: str | None,
    environ: Mapping[str, str],
    *,
    headers: Mapping[str, str] | None = None,
    timeout: float | None = None,
    insecure: bool | None = None,
) -> dict[str, Destination]:
    """The destination of each signal that is to be sent. `timeout` is in seconds; 0 is no limit.

    A bad argument raises ValueError. A bad variable gives one warning and is ignored.
    """
    given_url = _argument("endpoint", endpoint, parse_url)
    protocol = _argument("protocol", protocol, _protocol)
    given_headers = _argument("headers", headers, _header_mapping) or {}
    timeout = _argument("timeout", timeout, _seconds)
    if insecure is not None and not isinstance(insecure, bool):
        raise ValueError(f"insecure must be True or False, not {insecure!r}")

    base = given_url or _variable(environ, _PREFIX + "ENDPOINT", parse_url)
    any_endpoint = base is not None or endpoint_is_set(environ)
    destinations = {}
    for signal in SIGNALS:
        own = None if given_url else _variable(environ, _own(signal, "ENDPOINT"), parse_url)
        # Someone who names only a trace store has no collector for the rest on localhost.
        if _switched_off(environ, signal) or (any_endpoint and not (own or base)):
            continue
        if signal == "metrics":
            _variable(environ, _own(signal, "TEMPORALITY_PREFERENCE"), _cumulative)
        url = own or base
        chosen = protocol or _setting(environ, signal, "PROTOCOL", _protocol)
        if url is None:
            url = parse_url(f"http://localhost:{_GRPC_PORT if chosen == 'grpc' else _HTTP_PORT}")
        chosen = chosen or ("grpc" if url.port == _GRPC_PORT else "http/protobuf")
        if not url.scheme:
            plain = _first(insecure, _setting(environ, signal, "INSECURE", _boolean))
            url = url._replace(scheme="http" if plain else "https")
        seconds = _first(timeout, _setting(environ, signal, "TIMEOUT", _milliseconds))
        client_certificate, client_key = _client_identity(environ, signal)
        destinations[signal] = Destination(
            url=_request_url(url, chosen, None if own else signal),
            protocol=chosen,
            headers=_headers(environ, signal) | _basic_authorization(url) | given_headers,
            timeout=_DEFAULT_TIMEOUT_S if seconds is None else seconds or None,
            compression=_setting(environ, signal, "COMPRESSION", _compression) or "none",
            certificate=_setting(environ, signal, "CERTIFICATE", _file),
            client_certificate=client_certificate,
            client_key=client_key,
        )
    return destinations


def endpoint_is_set(environ: Mapping[str, str]) -> bool:
    """Whether the environment gives a usable endpoint for any signal."""
    names = [_PREFIX + "ENDPOINT", *(_own(signal, "ENDPOINT") for signal in SIGNALS)]
    return any(_variable(environ, name, parse_url) for name in names)


def resource_attributes(environ: Mapping[str, str]) -> dict[str, str]:
    """The attributes in OTEL_RESOURCE_ATTRIBUTES and OTEL_SERVICE_NAME."""
    attributes = _variable(environ, "OTEL_RESOURCE_ATTRIBUTES", _attribute_list) or {}
    if name := _variable(environ, "OTEL_SERVICE_NAME", _unicode):
        attributes["service.name"] = name
    return attributes


def require_transport(destinations: Mapping[str, Destination]) -> None:
    """Raise ImportError if a destination needs a package that is missing. Imports nothing."""
    if not any(destination["protocol"] == "grpc" for destination in destinations.values()):
        return
    try:
        found = find_spec("grpc") is not None
    except ValueError:  # already imported, by something that left it no spec
        found = True
    if not found:
        raise ImportError(
            "OTLP over gRPC needs stepring's `otlp` extra: pip install grpcio"
            " (or use the http/protobuf protocol, which needs no extra)",
            name="grpc",
        )


def export_interval(environ: Mapping[str, str]) -> float:
    """Seconds between OTLP requests of metrics."""
    return _variable(environ, "OTEL_METRIC_EXPORT_INTERVAL", _interval) or DEFAULT_INTERVAL_S


def describe_endpoint(destination: Destination) -> str:
    """The endpoint, without the parts that can hold a secret."""
    from urllib.parse import urlsplit

    url = urlsplit(destination["url"])
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def _argument(name: str, value: object, parse: Callable[..., _T]) -> _T | None:
    if value is None:
        return None
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None


def _variable(environ: Mapping[str, str], name: str, parse: Callable[[str], _T]) -> _T | None:
    text = environ.get(name, "").strip()
    if not text:
        return None
    try:
        return parse(text)
    except ValueError as error:
        warn_once(name, f"ignoring {name}: it {error}")
        return None


def _own(signal: str, name: str) -> str:
    return f"{_PREFIX}{signal.upper()}_{name}"


def _setting(
    environ: Mapping[str, str], signal: str, name: str, parse: Callable[[str], _T]
) -> _T | None:
    own = _variable(environ, _own(signal, name), parse)
    return own if own is not None else _variable(environ, _PREFIX + name, parse)


def _first(preferred: _T | None, fallback: _T | None) -> _T | None:
    return fallback if preferred is None else preferred


def _switched_off(environ: Mapping[str, str], signal: str) -> bool:
    # Other values, such as `console`, are meant for an SDK in the same process.
    return environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").strip().lower() == "none"


def parse_url(text: object) -> "SplitResult":
    """Split an endpoint. The scheme is empty for a bare `host:port`."""
    from urllib.parse import urlsplit

    expected = "must look like http://host:4318, https://host/path or host:4317"
    if not isinstance(text, str):
        raise ValueError(f"{expected}, but is of type {type(text).__name__}")
    text = text.strip()
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError(f"{expected}, but is empty or has a space or a non-ASCII character")
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        usable = url.port != 0 and bool((url.hostname or "").encode("idna"))
    except ValueError:  # its message would quote the text
        usable = False
    if not usable or not re.fullmatch(r"[\w.:%-]+", url.hostname or ""):
        raise ValueError(f"{expected}, but has no valid host and port")
    if url.scheme not in ("", "http", "https"):
        raise ValueError(f"{expected}, but has another scheme")
    if "@" in url.path + url.query + url.fragment:
        # A password with a slash in it would otherwise be taken for a path, and printed.
        raise ValueError(f"{expected}, but has an @ after the host; percent-encode credentials")
    return url


def _request_url(url: "SplitResult", protocol: str, signal_to_append: str | None) -> str:
    origin = f"{url.scheme}://{url.netloc.rpartition('@')[2].lower()}"
    if protocol == "grpc":
        return origin
    path = f"{url.path.rstrip('/')}/v1/{signal_to_append}" if signal_to_append else url.path
    return origin + (path or "/") + (f"?{url.query}" if url.query else "")


def _basic_authorization(url: "SplitResult") -> dict[str, str]:
    import binascii
    from urllib.parse import unquote_to_bytes

    if not (url.username or url.password):
        return {}
    credentials = unquote_to_bytes(f"{url.username}:{url.password or ''}")
    return {"authorization": f"Basic {binascii.b2a_base64(credentials, newline=False).decode()}"}


def _choice(text: object, valid: tuple[str, ...]) -> str:
    if not isinstance(text, str) or text.lower() not in valid:
        raise ValueError(f"must be {' or '.join(map(repr, valid))}, not {text!r}")
    return text.lower()


def _protocol(text: object) -> str:
    return _choice(text, PROTOCOLS)


def _compression(text: str) -> str:
    return _choice(text, ("gzip", "none"))


def _cumulative(text: str) -> None:
    if text.lower() != "cumulative":
        raise ValueError(
            f"asks for {text!r}, but stepring's metrics are always cumulative; if the back end"
            " needs deltas, send them through a Collector that converts them"
        )


def _boolean(text: str) -> bool:
    return _choice(text, ("true", "false")) == "true"


def _seconds(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise ValueError(f"must be a number of seconds, or 0 for no limit, not {value!r}")
    return float(min(value, _LONGEST_TIMEOUT_S))


def _milliseconds(text: str) -> float:
    """The timeout in seconds."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not number >= 0:
        raise ValueError(f"must be a number of milliseconds, or 0 for no limit, not {text!r}")
    if 0 < number < _LEAST_TIMEOUT_MS:
        # OpenTelemetry's Python SDK reads seconds, and hardly any request would finish in 10 ms.
        warn_once(
            "OTLP timeout unit",
            f"{_PREFIX}TIMEOUT is in milliseconds, but {number:g} is too few to mean that;"
            f" taking it as seconds (write {number * 1000:g} to say so)",
        )
        return number
    return _seconds(number / 1000)


def _interval(text: str) -> float:
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) >= 100):
        raise ValueError("must be a whole number of milliseconds, from 100 to 999999999")
    return int(text) / 1000


def _file(path: str) -> str:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        # People paste the key itself here, so the value is not quoted.
        raise ValueError("must be the path of a readable PEM file")
    return os.path.abspath(path)


def _client_identity(environ: Mapping[str, str], signal: str) -> tuple[str | None, str | None]:
    certificate = _setting(environ, signal, "CLIENT_CERTIFICATE", _file)
    key = _setting(environ, signal, "CLIENT_KEY", _file)
    if key and not certificate:
        warn_once(
            "OTLP client key",
            f"ignoring {_PREFIX}CLIENT_KEY: it needs {_PREFIX}CLIENT_CERTIFICATE as well",
        )
        return None, None
    return certificate, key or certificate  # one file may hold both


def _header(name: object, value: object) -> tuple[str, str]:
    """Check a header against the rules of both HTTP and gRPC."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_.-]+", name.strip()):
        raise ValueError("must have names made of letters, digits, '-', '_' and '.'")
    name = name.strip().lower()
    if re.fullmatch(_RESERVED_HEADER, name):
        raise ValueError(f"must not set {name}, which belongs to the protocol")
    if not isinstance(value, str) or not re.fullmatch(r"[ -~]*", value.strip()):
        raise ValueError("must have values that are strings of printable ASCII")
    return name, value.strip()


def _header_mapping(headers: object) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise ValueError(f"must map names to values, but is of type {type(headers).__name__}")
    return dict(_header(name, value) for name, value in headers.items())


def _headers(environ: Mapping[str, str], signal: str) -> dict[str, str]:
    variable = _own(signal, "HEADERS")
    if not environ.get(variable, "").strip():
        variable = _PREFIX + "HEADERS"
    headers = {}
    for number, pair in enumerate(environ.get(variable, "").split(","), 1):
        if not pair.strip():
            continue
        try:
            name, value = _header(*_pair(pair))
        except ValueError as error:
            warn_once(variable, f"ignoring entry {number} of {variable}: the list {error}")
        else:
            headers[name] = value
    return headers


def _pair(text: str) -> tuple[str, str]:
    from urllib.parse import unquote

    name, equals, value = text.partition("=")
    if not (equals and name.strip()):
        raise ValueError("must have the form name=value,name=value")
    try:
        name, value = _unicode(name), _unicode(value)
        return unquote(name.strip(), errors="strict"), unquote(value.strip(), errors="strict")
    except ValueError:
        raise ValueError("must be percent-encoded UTF-8") from None


def _attribute_list(text: str) -> dict[str, str]:
    return dict(_pair(pair) for pair in text.split(",") if pair.strip())


def _unicode(text: str) -> str:
    """os.environ escapes the bytes that the locale cannot decode, which in C is all but ASCII."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise ValueError("must be UTF-8") from None
