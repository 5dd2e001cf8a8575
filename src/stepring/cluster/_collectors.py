"""What gathers a node's metrics: an OpenTelemetry Collector, or a Prometheus agent.

Both take the node's name from HOSTNAME, so that one file serves every node of a role.
"""

from collections.abc import Mapping
from typing import NotRequired, TypedDict

from stepring.cluster._documents import Document, Quoted, as_yaml, unexpanded
from stepring.cluster._endpoints import Endpoint
from stepring.cluster._plan import LOOPBACK, Plan

_COLLECTORS_HOST = "${env:HOSTNAME}"


class _Client(TypedDict):
    endpoint: str
    headers: NotRequired[dict[str, str]]
    auth: NotRequired[dict[str, str]]


class _Scrape(TypedDict):
    job_name: str
    static_configs: list[dict[str, list[str] | dict[str, str]]]


def collector_config(plan: Plan) -> Document:
    protocols = {
        name: {"endpoint": f"{LOOPBACK}:{plan.ports[f'otlp-{name}']}"} for name in ("grpc", "http")
    }
    # A scrape's `job` and `instance`, which remote write makes from these attributes.
    identity = [
        {"key": "service.name", "value": "stepring", "action": "upsert"},
        {"key": "service.namespace", "action": "delete"},
        {"key": "service.instance.id", "value": _COLLECTORS_HOST, "action": "upsert"},
    ]
    client = _client(plan.write)
    remote_write = {
        "http": client,
        "translation_strategy": "UnderscoreEscapingWithoutSuffixes",
        "disable_scope_info": True,
        "target_info": {"enabled": False},
    }
    # A failure goes back to the job, which retries from its journal, in order. A queue here would
    # acknowledge events that it could still lose.
    unbuffered = {"sending_queue": {"enabled": False}, "retry_on_failure": {"enabled": False}}
    sink = {"otlp_http": {**_client(plan.forward), **unbuffered}} if plan.forward else {"nop": {}}
    passed_on = {"receivers": ["otlp"], "processors": ["memory_limiter"], "exporters": [*sink]}
    scraping = {
        "global": {"scrape_interval": f"{plan.interval_s}s"},
        "scrape_configs": _scrapes(plan, instance=_COLLECTORS_HOST),
    }
    service = {
        "telemetry": {"metrics": {"level": "none"}},  # its port, 8888, is also Jupyter's
        "pipelines": {
            "metrics/scraped": _metrics_pipeline("prometheus"),
            "metrics/pushed": _metrics_pipeline("otlp", "resource"),
            "logs": passed_on,
            "traces": passed_on,
        },
    }
    config = {
        "receivers": {"otlp": {"protocols": protocols}, "prometheus": {"config": scraping}},
        "processors": {
            "memory_limiter": {"check_interval": "1s", "limit_mib": 512},
            "resource": {"attributes": identity},
        },
        "exporters": {"prometheus_remote_write": remote_write, **sink},
        "service": service,
    }
    if plan.sigv4_region:
        config["extensions"] = {"sigv4auth": {"region": plan.sigv4_region, "service": "aps"}}
        config["service"] = {**service, "extensions": ["sigv4auth"]}
        client["auth"] = {"authenticator": "sigv4auth"}
    comment = f"For otelcol-contrib 0.158 or later, on {plan.role} nodes. It needs HOSTNAME set."
    secret = plan.write.secret or bool(plan.forward and plan.forward.secret)
    purpose = "OpenTelemetry Collector"
    return Document("otel-collector.yaml", purpose, as_yaml(comment, config), secret)


def agent_config(plan: Plan) -> Document:
    # Prometheus expands variables in external labels alone, and those never replace `instance`.
    labels = {"stepring_host": "${HOSTNAME}"}
    relabelling = [
        {"source_labels": ["stepring_host"], "regex": "(.+)", "target_label": "instance"},
        {"action": "labeldrop", "regex": "stepring_host"},
    ]
    access: dict[str, Mapping[str, str]] = {}
    if plan.write.login:
        user, password = plan.write.login
        access["basic_auth"] = {"username": Quoted(user), "password": Quoted(password)}
    if plan.sigv4_region:
        access["sigv4"] = {"region": plan.sigv4_region}
    remote_write = {"url": Quoted(plan.write.url), "write_relabel_configs": relabelling, **access}
    comment = (
        f"For a Prometheus agent on {plan.role} nodes. HOSTNAME must be in its environment.\n"
        "Prometheus 2 needs --enable-feature=agent,expand-external-labels, and 3 needs --agent."
    )
    config = {
        "global": {"scrape_interval": f"{plan.interval_s}s", "external_labels": labels},
        "scrape_configs": _scrapes(plan),
        "remote_write": [remote_write],
    }
    text = as_yaml(comment, config)
    return Document("prometheus-agent.yaml", "Or a Prometheus agent", text, plan.write.secret)


def job_environments(plan: Plan) -> list[Document]:
    """Each sends metrics one way only: both at once would write every series twice."""
    pushed = (
        "# For jobs on nodes that run the Collector.\n"
        f"OTEL_EXPORTER_OTLP_ENDPOINT=http://{LOOPBACK}:{plan.ports['otlp-http']}\n"
        "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf\n"
        f"OTEL_METRIC_EXPORT_INTERVAL={plan.interval_s * 1000}\n"
    )
    if plan.forward is None:
        pushed += (
            "# With no --forward, the Collector would only discard these.\n"
            "OTEL_LOGS_EXPORTER=none\nOTEL_TRACES_EXPORTER=none\n"
        )
    documents = [Document("job.env", "Jobs' environment, with the Collector", pushed)]
    if "stepring" in plan.exporters:
        scraped = (
            "# For jobs on nodes that run the Prometheus agent.\n"
            f"STEPRING_METRICS_PORT={plan.ports['stepring']}\n"
        )
        documents.append(Document("job-agent.env", "Jobs' environment, with the agent", scraped))
    return documents


def _scrapes(plan: Plan, **labels: str) -> list[_Scrape]:
    given = {"labels": labels} if labels else {}
    targets = {name: f"{LOOPBACK}:{plan.ports[name]}" for name in plan.exporters}
    return [
        {"job_name": name, "static_configs": [{"targets": [target], **given}]}
        for name, target in targets.items()
    ]


def _metrics_pipeline(receiver: str, *processors: str) -> dict[str, list[str]]:
    return {
        "receivers": [receiver],
        "processors": ["memory_limiter", *processors],
        "exporters": ["prometheus_remote_write"],
    }


def _client(endpoint: Endpoint) -> _Client:
    settings: _Client = {"endpoint": unexpanded(endpoint.url)}
    if endpoint.authorization:
        settings["headers"] = {"Authorization": unexpanded(endpoint.authorization)}
    return settings
