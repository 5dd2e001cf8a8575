"""Writes a cluster's files, and says how to install them."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from stepring.cluster import _kubernetes, _units
from stepring.cluster._alerts import alert_rules
from stepring.cluster._collectors import agent_config, collector_config, job_environments
from stepring.cluster._documents import Document
from stepring.cluster._exporters import exporter_settings
from stepring.cluster._grafana import DATA_SOURCE, grafana_provisioning
from stepring.cluster._output import write_documents
from stepring.cluster._plan import INSTALLED, LOCAL_IMAGE, Plan


def write_cluster_config(plan: Plan, directory: Path, force: bool = False) -> list[str]:
    """Returns the lines to show."""
    collector, agent = collector_config(plan), agent_config(plan)
    settings = [collector, agent, *exporter_settings(plan), *job_environments(plan)]
    exporters = _units.exporter_units(plan)
    documents = [
        *settings,
        *(_units.collector_unit(plan, collector), _units.agent_unit(plan, agent)),
        *exporters.values(),
        *(alert_rules(), *grafana_provisioning(plan), _kubernetes.serve_manifest(plan.image)),
    ]
    notes = [*write_documents(directory, documents, force), *_warnings(plan)]
    width = max(len(each.path) for each in documents)
    return [
        f"Wrote {len(documents)} files to {directory}:",
        *(
            f"  {each.path:{width}}  {each.purpose}{' (secret: mode 600)' * each.secret}"
            for each in documents
        ),
        "",
        *_steps(plan, directory, settings, list(exporters)),
        *(["", *notes] if notes else []),
    ]


def _steps(
    plan: Plan, directory: Path, settings: Sequence[Document], exporters: Sequence[str]
) -> Iterator[str]:
    yield f"On each {plan.role} node, as root, with the Collector and the exporters installed:"
    yield f"  cd {shlex.quote(str(directory.absolute()))}"
    yield f"  mkdir -p {INSTALLED}"
    yield f"  cp --preserve=mode {' '.join(each.path for each in settings)} {INSTALLED}/"
    yield "  cp systemd/*.service /etc/systemd/system/ && systemctl daemon-reload"
    for other in _units.conflicting_services(plan):
        yield f"  systemctl disable --now {other}  # if its package started it: it has our ports"
    yield f"  systemctl enable --now {' '.join([_units.COLLECTOR_UNIT, *exporters])}"
    yield "In each job's script:"
    yield f"  set -a; . {INSTALLED}/job.env; set +a"
    environment = ", and job-agent.env" if "stepring" in plan.exporters else ""
    yield f"To use Prometheus in place of the Collector, take {_units.AGENT_UNIT}{environment}."
    yield "On the Prometheus server, add alerts.yaml to rule_files."
    yield "On Grafana's host, as root:"
    yield "  cp -r grafana/. /etc/grafana/"
    if plan.query and plan.query.secret:
        yield f"  install -o grafana -m 600 {DATA_SOURCE} /etc/{DATA_SOURCE}"
    yield "  systemctl restart grafana-server"
    yield "For a server on Kubernetes, with its token in the file `token`:"
    yield f"  kubectl create secret generic {_kubernetes.NAME} --from-file=token"
    yield "  kubectl apply -f kubernetes/"


def _warnings(plan: Plan) -> Iterator[str]:
    if plan.query is None:
        yield (
            "Grafana has no data source yet: the remote-write URL does not tell where queries go."
            " Give --query-url."
        )
    if plan.sigv4_region:
        yield "Grafana needs sigv4_auth_enabled = true, in the [auth] section of grafana.ini."
    if plan.advanced and "dcgm" in plan.exporters:
        yield (
            "An exporter older than DCGM 4 refuses NVLink 5's fields. For one, remove the"
            " NVLINK_COUNT rows of dcgm-counters.csv."
        )
    if plan.forward is None:
        yield "Only metrics leave a node. To pass on logs and traces too, give --forward."
    if plan.image == LOCAL_IMAGE:
        yield f"The manifest's image is {LOCAL_IMAGE}. Build that, or give --image."
    if any(each and each.exposed for each in (plan.write, plan.query, plan.forward)):
        yield "Warning: credentials will cross the network unencrypted. Use https://."
