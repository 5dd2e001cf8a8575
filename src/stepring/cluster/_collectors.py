"""What gathers a node's metrics: an OpenTelemetry Collector, or a Prometheus agent.

Both take the node's name from HOSTNAME, so that one file serves every node of a role.
"""

from typing import Any

from stepring.cluster._documents import Document, Quoted, as_yaml, unexpanded
from stepring.cluster._endpoints import Endpoint
from stepring.cluster._plan import LOOPBACK, Plan

_COLLECTORS_HOST = "${env:HOSTNAME}"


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
    sink, sink_settings = _sink(plan.forward)
    passed_on = {"receivers": ["otlp"], "processors": ["memory_limiter"], "exporters": [sink]}
    config: dict[str, Any] = {
        "receivers": {
            "otlp": {"protocols": protocols},
            "prometheus": {"config": _scrapes(plan, {"labels": {"instance": _COLLECTORS_HOST}})},
        },
        "processors": {
            "memory_limiter": {"check_interval": "1s", "limit_mib": 512},
            "resource": {"attributes": identity},
        },
        "exporters": {"prometheus_remote_write": remote_write, sink: sink_settings},
        "service": {
            "telemetry": {"metrics": {"level": "none"}},  # its port, 8888, is also Jupyter's
            "pipelines": {
                "metrics/scraped": _metrics_pipeline("prometheus"),
                "metrics/pushed": _metrics_pipeline("otlp", "resource"),
                "logs": passed_on,
                "traces": passed_on,
            },
        },
    }
    if plan.sigv4_region:
        config["extensions"] = {"sigv4auth": {"region": plan.sigv4_region, "service": "aps"}}
        config["service"]["extensions"] = ["sigv4auth"]
        client["auth"] = {"authenticator": "sigv4auth"}
    comment = f"For otelcol-contrib 0.158 or later, on {plan.role} nodes. It needs HOSTNAME set."
    secret = plan.write.secret or bool(plan.forward and plan.forward.secret)
    purpose = "OpenTelemetry Collector"
    return Document("otel-collector.yaml", purpose, as_yaml(comment, config), secret)


def agent_config(plan: Plan) -> Document:
    config = _scrapes(plan, {})
    # Prometheus expands variables in external labels alone, and those never replace `instance`.
    config["global"]["external_labels"] = {"stepring_host": "${HOSTNAME}"}
    remote_write: dict[str, Any] = {
        "url": Quoted(plan.write.url),
        "write_relabel_configs": [
            {"source_labels": ["stepring_host"], "regex": "(.+)", "target_label": "instance"},
            {"action": "labeldrop", "regex": "stepring_host"},
        ],
    }
    if plan.write.login:
        user, password = plan.write.login
        remote_write["basic_auth"] = {"username": Quoted(user), "password": Quoted(password)}
    if plan.sigv4_region:
        remote_write["sigv4"] = {"region": plan.sigv4_region}
    comment = (
        f"For a Prometheus agent on {plan.role} nodes. HOSTNAME must be in its environment.\n"
        "Prometheus 2 needs --enable-feature=agent,expand-external-labels, and 3 needs --agent."
    )
    text = as_yaml(comment, config | {"remote_write": [remote_write]})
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


def _scrapes(plan: Plan, of_each_target: dict[str, Any]) -> dict[str, Any]:
    return {
        "global": {"scrape_interval": f"{plan.interval_s}s"},
        "scrape_configs": [
            {
                "job_name": name,
                "static_configs": [
                    {"targets": [f"{LOOPBACK}:{plan.ports[name]}"], **of_each_target}
                ],
            }
            for name in plan.exporters
        ],
    }


def _metrics_pipeline(receiver: str, *processors: str) -> dict[str, list[str]]:
    return {
        "receivers": [receiver],
        "processors": ["memory_limiter", *processors],
        "exporters": ["prometheus_remote_write"],
    }


def _sink(forward: Endpoint | None) -> tuple[str, dict[str, Any]]:
    if forward is None:
        return "nop", {}
    # A failure goes back to the job, which retries from its journal, in order. A queue here would
    # acknowledge events that it could still lose.
    unbuffered = {"sending_queue": {"enabled": False}, "retry_on_failure": {"enabled": False}}
    return "otlp_http", _client(forward) | unbuffered


def _client(endpoint: Endpoint) -> dict[str, Any]:
    settings: dict[str, Any] = {"endpoint": unexpanded(endpoint.url)}
    if endpoint.authorization:
        settings["headers"] = {"Authorization": unexpanded(endpoint.authorization)}
    return settings
