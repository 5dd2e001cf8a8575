"""Grafana's provisioning: the data source, and the dashboards."""

from collections.abc import Mapping

from stepring.cluster._dashboards import DATA_SOURCE_UID, dashboards
from stepring.cluster._documents import Document, as_yaml, unexpanded
from stepring.cluster._endpoints import Endpoint
from stepring.cluster._plan import Plan

DATA_SOURCE = "grafana/provisioning/datasources/stepring.yaml"


def grafana_provisioning(plan: Plan) -> list[Document]:
    provider = {
        "name": "stepring",
        "type": "file",
        "folder": "stepring",
        "options": {"path": "/etc/grafana/dashboards/stepring"},
    }
    providers = as_yaml("Loads the dashboards.", {"apiVersion": 1, "providers": [provider]})
    return [
        *([_data_source(plan, plan.query)] if plan.query else []),
        Document("grafana/provisioning/dashboards/stepring.yaml", "Loads dashboards", providers),
        *(
            Document(f"grafana/dashboards/stepring/{name}", "Dashboard", text)
            for name, text in dashboards().items()
        ),
    ]


def _data_source(plan: Plan, query: Endpoint) -> Document:
    settings: dict[str, str | bool] = {"httpMethod": "POST", "timeInterval": f"{plan.interval_s}s"}
    if plan.sigv4_region:
        settings.update(sigV4Auth=True, sigV4AuthType="default", sigV4Region=plan.sigv4_region)
    source: dict[str, str | bool | Mapping[str, str | bool]] = {
        "name": "stepring",
        "uid": DATA_SOURCE_UID,
        "type": "prometheus",
        "access": "proxy",
        "url": unexpanded(query.url),
        "jsonData": settings,
    }
    if query.login:
        user, password = map(unexpanded, query.login)
        source.update(
            basicAuth=True, basicAuthUser=user, secureJsonData={"basicAuthPassword": password}
        )
    text = as_yaml(
        "The dashboards find this by its uid.", {"apiVersion": 1, "datasources": [source]}
    )
    return Document(DATA_SOURCE, "Data source", text, query.secret)
