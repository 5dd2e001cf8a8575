"""Prometheus alert rules. A device's may come from a job, or from the node's exporters."""

from typing import NamedTuple

from stepring.cluster._documents import Document, as_yaml
from stepring.model import DCGM_NVLINK_ERRORS

_JOB = "{{ $labels.job_name }}"
_NODE = "{{ $labels.instance }}"
_GPU = "GPU {{ $labels.gpu_index }} of " + _NODE
_RANK = "{{ with $labels.rank }} at rank {{ . }}{{ end }}"

# Those that a healthy, busy fabric does not show: it resends some packets as a matter of course.
# They are named one by one, since increase() refuses series that differ only in name.
_EFA_ERRORS = ("rx_drops", "rdma_read_wr_err", "rdma_write_wr_err", "unresponsive_remote_events")
_LINK_ERRORS = (
    *(f"efa_{name}" for name in _EFA_ERRORS),
    *(f"node_amazonefa_{name}{suffix}" for name in _EFA_ERRORS for suffix in ("", "_total")),
    *(f"infiniband_{name}" for name in ("symbol_error", "link_downed", "port_rcv_errors")),
    *(
        f"node_infiniband_{name}_total"
        for name in ("symbol_error", "link_downed", "port_errors_received")
    ),
)
# After these NVIDIA's device plugin for Kubernetes still takes the GPU to be healthy.
_APPLICATION_XIDS = (13, 31, 43, 45, 68, 109)


class _Rule(NamedTuple):
    name: str
    expression: str
    summary: str
    lasting: str = "0s"
    severity: str = "warning"


def alert_rules() -> Document:
    groups = []
    for group, rules in (("stepring-jobs", _job_rules()), ("stepring-nodes", _node_rules())):
        entries = [
            {"alert": rule.name, "expr": rule.expression, "for": rule.lasting}
            | {"labels": {"severity": rule.severity}, "annotations": {"summary": rule.summary}}
            for rule in rules
        ]
        groups.append({"name": group, "rules": entries})
    text = as_yaml("For the server that receives the remote writes.", {"groups": groups})
    return Document("alerts.yaml", "Alert rules", text)


def _job_rules() -> list[_Rule]:
    lost = _changed('stepring_events_lost_total{reason!="trimmed"}')
    return [
        _Rule(
            "StepringHang",
            "max by (job_name) (stepring_hang_seconds) > 60",
            f"{_JOB} has not moved for {{{{ $value | humanizeDuration }}}}." + _explanation("hang"),
            severity="critical",
        ),
        _Rule(
            "StepringStraggler",
            'max by (job_name, rank) (stepring_finding_active{type="straggler"}) == 1',
            f"{_JOB} is held up by a straggler{_RANK}." + _explanation("straggler", "rank"),
            lasting="10m",
        ),
        _Rule(
            "StepringMemoryGrowth",
            'max by (job_name, rank) (stepring_finding_active{type="memory_growth"}) == 1',
            f"{_JOB} is on course to run out of memory{_RANK}. `stepring report` says when.",
        ),
        _Rule(
            "StepringLowGoodput",
            "max by (job_name) (stepring_net_goodput_ratio) < 0.5"
            " and on (job_name) stepring_running == 1"
            " and on (job_name) sum by (job_name, instance) (stepring_time_seconds) > 3600",
            f"{_JOB} has a net goodput of {{{{ $value | humanizePercentage }}}}.",
            lasting="15m",
        ),
        _Rule(
            "StepringEventsLost",
            f"max by (job_name, reason) ({lost})",
            f"{_JOB} has {{{{ $labels.reason }}}} events, so its report is incomplete.",
        ),
        _Rule(
            "StepringExportLag",
            "max by (job_name, instance) (stepring_export_lag_events) > 100000",
            f"{_JOB} on {_NODE} has {{{{ $value | humanize }}}} events yet to send.",
            lasting="10m",
        ),
    ]


def _node_rules() -> list[_Rule]:
    hardware_xid = " != ".join(map(str, (_new_xid(), *_APPLICATION_XIDS)))
    return [
        _Rule(
            "StepringGpuHot",
            _by_gpu(
                "nvidia_temperature > 85 or amd_temperature > 100", "DCGM_FI_DEV_GPU_TEMP > 85"
            ),
            f"{_GPU} is at {{{{ $value }}}} C.",
            lasting="5m",
        ),
        _Rule(
            "StepringGpuXid",
            hardware_xid,
            f"{_GPU} reported XID {{{{ $value }}}}.",
            severity="critical",
        ),
        _Rule(
            "StepringGpuApplicationXid",
            f"{_new_xid()} unless {hardware_xid}",
            f"{_GPU} reported XID {{{{ $value }}}}, which is usually the program's error.",
        ),
        _Rule(
            "StepringNvlinkErrors",
            _by_gpu(_rising("nvidia_nvlink_errors"), _rising(*DCGM_NVLINK_ERRORS)),
            f"{_GPU} has NVLink errors.",
        ),
        _Rule(
            "StepringLinkErrors",
            f"max by (instance, device, port) ({_rising(*_LINK_ERRORS)})",
            f"{{{{ $labels.device }}}} of {_NODE} has errors or drops.",
        ),
        _Rule(
            "StepringExporterDown",
            'up{job=~"node|dcgm|efa|slurm"} == 0',  # a job's port is shut between jobs
            f"The {{{{ $labels.job }}}} exporter of {_NODE} does not answer.",
            lasting="5m",
        ),
        _Rule(
            "StepringNodeSilent",
            'max_over_time(up{job="node"}[1h]) unless up{job="node"}',
            f"{_NODE} has stopped sending metrics.",
            lasting="5m",
        ),
    ]


def _explanation(kind: str, *labels: str) -> str:
    """Looked up for the summary: as labels, they would make a new alert each time they changed."""
    labels = ("job_name", *labels)
    matchers = ", ".join([f"type='{kind}'", *(f"{name}=%q" for name in labels)])
    values = " ".join(f"$labels.{name}" for name in labels)
    return (
        f'{{{{ with printf "stepring_finding_info{{{matchers}}} == 1" {values} | query }}}}'
        "{{ with (first .).Labels }}{{ with .cause }} Cause: {{ . }}.{{ end }}"
        "{{ if .frame }} {{ with .rank }}Rank {{ . }}{{ else }}It{{ end }} is at {{ .frame }}."
        "{{ end }}{{ end }}{{ end }}"
    )


def _changed(series: str) -> str:
    """Unlike increase(), this sees a series that begins above 0."""
    return f"{series} > 0 unless {series} == {series} offset 15m"


def _new_xid() -> str:
    """A GPU keeps its last code, so a series that begins with one, as a new job's does, is ignored.

    Jobs number their GPUs from 0, so the UUID tells them apart. An exporter may show no code until
    there is one: its temperature then stands for a code of 0.
    """
    dcgm = "DCGM_FI_DEV_XID_ERRORS or on (instance, gpu) 0 * DCGM_FI_DEV_GPU_TEMP"
    relabelled = _copy_label(_copy_label(dcgm, "gpu", "gpu_index"), "UUID", "gpu_uuid")
    code = f"max by (instance, gpu_index, gpu_uuid) (nvidia_xid_errors or {relabelled})"
    return f"max by (instance, gpu_index) ({code} > 0 and changes({code}[15m:30s]) > 0)"


def _rising(*counters: str) -> str:
    return " or ".join(f"increase({name}[10m]) > 0" for name in counters)


def _by_gpu(from_jobs: str, from_dcgm: str) -> str:
    relabelled = _copy_label(from_dcgm, "gpu", "gpu_index")
    return f"max by (instance, gpu_index) ({from_jobs} or {relabelled})"


def _copy_label(series: str, source: str, target: str) -> str:
    return f'label_replace({series}, "{target}", "$1", "{source}", "(.*)")'
