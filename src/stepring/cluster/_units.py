"""systemd units. No text of the user's goes into one, so nothing needs escaping."""

from stepring.cluster._documents import Document
from stepring.cluster._plan import INSTALLED, LOOPBACK, Plan

COLLECTOR_UNIT = "stepring-otel-collector"
AGENT_UNIT = "stepring-prometheus-agent"

_TITLES = {"node": "node", "dcgm": "DCGM", "efa": "EFA", "slurm": "Slurm"}
_UNPRIVILEGED = "DynamicUser=yes"
_HOST = "Environment=HOSTNAME=%H"


def exporter_units(plan: Plan) -> dict[str, Document]:
    """By the unit's name."""
    address = {name: f"{LOOPBACK}:{port}" for name, port in plan.ports.items()}
    services = {
        "node": [
            _UNPRIVILEGED,
            f"EnvironmentFile={INSTALLED}/node-exporter.env",
            # Debian renames the program.
            "ExecStart=/bin/sh -c 'exec \"$$(command -v prometheus-node-exporter"
            " || echo node_exporter)\" $$ARGS'",
        ],
        "dcgm": [  # as root, which the profiling fields need
            f"ExecStart=dcgm-exporter -f {INSTALLED}/dcgm-counters.csv -a {address['dcgm']}"
            f" -c {plan.interval_s * 1000}"
        ],
        "efa": [
            _UNPRIVILEGED,
            f"ExecStart=efa_exporter --web.listen-address={address['efa']}"
            " --collector.disable-defaults --collector.amazonefa",
        ],
        "slurm": [
            "User=slurm",
            "Environment=PATH=/opt/slurm/bin:/usr/local/bin:/usr/bin:/bin",
            f"ExecStart=slurm_exporter --web.listen-address={address['slurm']}",
        ],
    }
    names = {f"stepring-{name}-exporter": name for name in plan.exporters if name in services}
    return {
        unit: _unit(unit, f"{_TITLES[name]} exporter", services[name])
        for unit, name in names.items()
    }


def conflicting_services(plan: Plan) -> list[str]:
    """The service that the Collector's package starts, if it would have one of our ports."""
    ours = {plan.ports["otlp-grpc"], plan.ports["otlp-http"]}
    return ["otelcol-contrib"] if ours & {4317, 4318} else []


def collector_unit(plan: Plan, config: Document) -> Document:
    access, path = _access_to(config)
    service = [_UNPRIVILEGED, _HOST, *access, f"ExecStart=otelcol-contrib --config={path}"]
    return _unit(
        COLLECTOR_UNIT, "OpenTelemetry Collector", service, AGENT_UNIT, *conflicting_services(plan)
    )


def agent_unit(plan: Plan, config: Document) -> Document:
    access, path = _access_to(config)
    start = (
        'ExecStart=/bin/sh -c \'case "$$(prometheus --version 2>&1)" in \\\n'
        '  "prometheus, version 2."*) mode=--enable-feature=agent,expand-external-labels;; \\\n'
        "  *) mode=--agent;; esac; \\\n"
        f"  exec prometheus $$mode --config.file={path} \\\n"
        "  --storage.agent.path=${STATE_DIRECTORY}"
        f" --web.listen-address={LOOPBACK}:{plan.ports['agent']}'"
    )
    service = [_UNPRIVILEGED, _HOST, f"StateDirectory={AGENT_UNIT}", *access, start]
    return _unit(AGENT_UNIT, "Prometheus agent", service, COLLECTOR_UNIT)


def _access_to(config: Document) -> tuple[list[str], str]:
    """Only root can read a file with a secret, so systemd hands the service a copy."""
    path = f"{INSTALLED}/{config.path}"
    if not config.secret:
        return [], path
    return [f"LoadCredential={config.path}:{path}"], f"${{CREDENTIALS_DIRECTORY}}/{config.path}"


def _unit(name: str, what: str, service: list[str], *conflicts: str) -> Document:
    """`conflicts` would write the same series, or take the same ports."""
    lines = [
        *("[Unit]", f"Description=stepring: {what}"),
        *("Wants=network-online.target", "After=network-online.target"),
        *(f"Conflicts={other}.service" for other in conflicts),
        *("", "[Service]", *service, "Restart=always", "RestartSec=5"),
        *("", "[Install]", "WantedBy=multi-user.target", ""),
    ]
    return Document(f"systemd/{name}.service", f"Runs the {what}", "\n".join(lines))
