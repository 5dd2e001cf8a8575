"""What the user asked for, checked before anything is written."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from stepring._version import VERSION
from stepring.cluster._endpoints import Endpoint, parse_endpoint, query_endpoint_of

LOOPBACK = "127.0.0.1"
INSTALLED = "/etc/stepring"
LOCAL_IMAGE = f"stepring:{VERSION}".replace("+", "-")

# An exporter's name is also the `job` label of its series.
_EXPORTER_PORTS = {"node": 9100, "dcgm": 9400, "efa": 9109, "slurm": 9341, "stepring": 9464}
_OWN_PORTS = {"otlp-grpc": 4317, "otlp-http": 4318, "agent": 9099}
_ROLES = {
    "controller": ("node", "slurm"),
    "compute": ("node", "dcgm", "efa", "stepring"),
    "login": ("node",),
}
_OPTIONAL = ("dcgm", "efa", "slurm")
_LONGEST_TOKEN = 8192


class Plan(NamedTuple):
    write: Endpoint
    query: Endpoint | None
    forward: Endpoint | None
    sigv4_region: str | None
    role: str
    advanced: bool
    exporters: tuple[str, ...]
    ports: dict[str, int]
    interval_s: int
    image: str


def make_plan(
    remote_write_url: str,
    *,
    sigv4_region: str | None = None,
    role: str = "compute",
    advanced: bool = False,
    query_url: str | None = None,
    forward: str | None = None,
    forward_token_file: Path | None = None,
    without: Sequence[str] = (),
    ports: Sequence[str] = (),
    interval_s: int = 15,
    image: str | None = None,
) -> Plan:
    """Raises ValueError, naming the flag, for whatever could not work."""
    write = parse_endpoint("--remote-write-url", remote_write_url)
    query = query_endpoint_of(write) if query_url is None else _base("--query-url", query_url)
    _check_sigv4(sigv4_region, [write, query] if query else [write])
    if (role := role.lower()) not in _ROLES:
        raise ValueError(f"--role must be one of {', '.join(_ROLES)}")
    if not (left_out := {name.lower() for name in without}) <= set(_OPTIONAL):
        raise ValueError(f"--without takes one of {', '.join(_OPTIONAL)}; repeat it for more")
    if image is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]{0,511}", image):
        raise ValueError("--image must be a container image, such as registry.example/name:tag")
    exporters = tuple(name for name in _ROLES[role] if name not in left_out)
    chosen = _ports(ports, exporters)
    return Plan(
        write=write,
        query=query,
        forward=_forward(forward, forward_token_file, chosen["otlp-http"]),
        sigv4_region=sigv4_region,
        role=role,
        advanced=advanced,
        exporters=exporters,
        ports=chosen,
        interval_s=interval_s,
        image=image or LOCAL_IMAGE,
    )


def _base(flag: str, text: str) -> Endpoint:
    """An endpoint to which its client appends a path."""
    endpoint = parse_endpoint(flag, text)
    if "?" in endpoint.url or re.search(r"/v1/(query|logs|traces)/?$", endpoint.url):
        raise ValueError(f"{flag} must be a base URL: no ?query, /api/v1/query or /v1/logs")
    return endpoint


def _check_sigv4(region: str | None, endpoints: list[Endpoint]) -> None:
    if region is not None and not re.fullmatch(r"[a-z]{2,4}(-[a-z]{1,16}){1,2}-[0-9]{1,2}", region):
        raise ValueError("--sigv4-region must be an AWS region, such as us-west-2")
    for endpoint in endpoints:
        if region and endpoint.login:
            raise ValueError("give either --sigv4-region or a user and password in the URL")
        host = urlsplit(endpoint.url).hostname or ""
        named = re.fullmatch(r"aps-workspaces\.([a-z0-9-]+)\.amazonaws\.com", host)
        if named and named[1] != region:
            raise ValueError(f"the workspace is in {named[1]}; give --sigv4-region {named[1]}")


def _forward(url: str | None, token_file: Path | None, own_port: int) -> Endpoint | None:
    if url is None:
        if token_file is not None:
            raise ValueError("--forward-token-file needs --forward")
        return None
    endpoint = _base("--forward", url)
    port = urlsplit(endpoint.url).port
    if endpoint.local and port == own_port:
        raise ValueError("--forward would have each node's Collector send to itself; name the host")
    if port == _OWN_PORTS["otlp-grpc"]:
        raise ValueError("--forward speaks OTLP over HTTP, and 4317 is gRPC's port; try 4318")
    if token_file is None:
        return endpoint
    if endpoint.login:
        raise ValueError("give either --forward-token-file or a user and password in --forward")
    with token_file.open("rb") as file:
        saved = file.read(_LONGEST_TOKEN + 1)
    wide = saved.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    token = saved.decode("utf-16" if wide else "utf-8-sig", errors="replace").strip()
    if len(saved) > _LONGEST_TOKEN or not re.fullmatch(r"[!-~]+", token):
        raise ValueError(f"{token_file} must hold one token, in ASCII, of at most 8 KiB")
    return endpoint._replace(token=token)


def _ports(overrides: Sequence[str], exporters: Sequence[str]) -> dict[str, int]:
    ports = _EXPORTER_PORTS | _OWN_PORTS
    for override in overrides:
        name, _, port = override.lower().partition("=")
        if name not in ports or not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
            raise ValueError(
                f"--port takes NAME=PORT, with a port from 1 to 65535 for {', '.join(ports)}"
            )
        ports[name] = int(port)
    taken: dict[int, str] = {}
    for name in (*exporters, *_OWN_PORTS):
        if (other := taken.setdefault(ports[name], name)) != name:
            raise ValueError(f"{other} and {name} both have port {ports[name]}; change a --port")
    return ports
