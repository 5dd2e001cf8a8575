"""Each alert, evaluated by promtool on series that should fire it and on some that should not."""

import re
from pathlib import Path

import yaml

from stepring.cluster._alerts import alert_rules
from stepring.model._device_metrics import METRICS, is_link_error
from support.processes import require_program, run_command

GPU = {"instance": "n", "gpu_index": "0"}
OTHER_GPU = {"instance": "n", "gpu_index": "1"}
APPLICATION_XIDS = {
    f'DCGM_FI_DEV_XID_ERRORS{{instance="app",gpu="{code}"}}': f"0x35 {code}x4"
    for code in (13, 31, 43, 45, 68, 109)
}

# For each alert: series with a sample a minute, and all that should be firing at minute 40.
CASES = {
    "StepringHang": (
        {
            'stepring_hang_seconds{job_name="a",observer="0"}': "0x37 60 120 180",
            'stepring_hang_seconds{job_name="a",observer="serve"}': "0x37 50 110 170",
            'stepring_hang_seconds{job_name="brief"}': "0x39 20",
            'stepring_finding_info{job_name="a",type="hang",rank="2",frame="a.py:4 f"}': "1x40",
            'stepring_finding_info{job_name="a",type="hang",rank="1",frame="old.py:1 f"}': "0x40",
        },
        [({"job_name": "a"}, "a has not moved for 3m 0s. Rank 2 is at a.py:4 f.")],
    ),
    "StepringStraggler": (
        {
            'stepring_finding_active{job_name="a",type="straggler",rank="5"}': "1x40",
            'stepring_finding_active{job_name="rotating",type="straggler"}': "1x40",
            'stepring_finding_active{job_name="brief",type="straggler"}': "0x37 1 1 1",
            'stepring_finding_active{job_name="fine",type="compute_bound"}': "1x40",
            'stepring_finding_info{job_name="a",type="straggler",rank="5",cause="gc"}': "_x38 1x2",
            'stepring_finding_info{job_name="a",type="straggler",rank="1",cause="io"}': "1x40",
        },
        [
            ({"job_name": "a", "rank": "5"}, "a is held up by a straggler at rank 5. Cause: gc."),
            ({"job_name": "rotating"}, "rotating is held up by a straggler."),
        ],
    ),
    "StepringMemoryGrowth": (
        {
            'stepring_finding_active{job_name="a",type="memory_growth",rank="5"}': "0x38 1 1",
            'stepring_finding_active{job_name="over",type="memory_growth"}': "1x30 0x9",
        },
        [
            (
                {"job_name": "a", "rank": "5"},
                "a is on course to run out of memory at rank 5. `stepring report` says when.",
            )
        ],
    ),
    "StepringLowGoodput": (
        {
            f'{name}{{job_name="{job}"}}': f"{value}x40"
            for job, values in {
                "a": (0.25, 1, 9000),
                "good": (0.9, 1, 9000),
                "over": (0.25, 0, 9000),
                "young": (0.25, 1, 600),
            }.items()
            for name, value in zip(
                ("stepring_net_goodput_ratio", "stepring_running", "stepring_time_seconds"),
                values,
                strict=True,
            )
        },
        [({"job_name": "a"}, "a has a net goodput of 25%.")],
    ),
    "StepringEventsLost": (
        {
            'stepring_events_lost_total{job_name="a",reason="dropped"}': "_x38 7 7 7",
            'stepring_events_lost_total{job_name="a",reason="damaged"}': "0x40",
            'stepring_events_lost_total{job_name="a",reason="trimmed"}': "0+9x40",
            'stepring_events_lost_total{job_name="once",reason="dropped"}': "7x40",
        },
        [
            (
                {"job_name": "a", "reason": "dropped"},
                "a has dropped events, so its report is incomplete.",
            )
        ],
    ),
    "StepringExportLag": (
        {
            'stepring_export_lag_events{job_name="a",instance="n"}': "0+10000x40",
            'stepring_export_lag_events{job_name="steady",instance="n"}': "900x40",
        },
        [({"job_name": "a", "instance": "n"}, "a on n has 400k events yet to send.")],
    ),
    "StepringGpuHot": (
        {
            'nvidia_temperature{instance="n",gpu_index="0"}': "90x40",
            'DCGM_FI_DEV_GPU_TEMP{instance="n",gpu="0"}': "90x40",
            'DCGM_FI_DEV_GPU_TEMP{instance="n",gpu="1"}': "88x40",
            'nvidia_temperature{instance="n",gpu_index="2"}': "70x39 95",
            'amd_temperature{instance="m",gpu_index="0"}': "90x40",
        },
        [(GPU, "GPU 0 of n is at 90 C."), (OTHER_GPU, "GPU 1 of n is at 88 C.")],
    ),
    "StepringGpuXid": (
        {
            'nvidia_xid_errors{instance="n",gpu_index="0"}': "79x35 48x4",
            'DCGM_FI_DEV_XID_ERRORS{instance="n",gpu="1"}': "0x35 79x4",
            'DCGM_FI_DEV_XID_ERRORS{instance="n",gpu="2"}': "79x40",
            'DCGM_FI_DEV_XID_ERRORS{instance="n",gpu="3"}': "0x40",
            **APPLICATION_XIDS,
            # New jobs, on GPUs with old errors. The last has its own number for GPU 2.
            'nvidia_xid_errors{instance="n",gpu_index="2",job_name="new"}': "_x35 79x4",
            'nvidia_xid_errors{instance="m",gpu_index="0",job_name="new"}': "_x35 79x4",
            'nvidia_xid_errors{instance="n",gpu_index="3",gpu_uuid="GPU-2"}': "_x35 79x4",
            # A young job's error, and the first that an exporter has shown.
            'nvidia_xid_errors{instance="young",gpu_index="0"}': "_x35 0 0 74x3",
            'DCGM_FI_DEV_GPU_TEMP{instance="first",gpu="0",UUID="GPU-f"}': "60x40",
            'DCGM_FI_DEV_XID_ERRORS{instance="first",gpu="0",UUID="GPU-f",err_code="94"}': (
                "_x36 94x4"
            ),
        },
        [
            (GPU, "GPU 0 of n reported XID 48."),
            (OTHER_GPU, "GPU 1 of n reported XID 79."),
            (GPU | {"instance": "young"}, "GPU 0 of young reported XID 74."),
            (GPU | {"instance": "first"}, "GPU 0 of first reported XID 94."),
        ],
    ),
    "StepringGpuApplicationXid": (
        APPLICATION_XIDS | {'nvidia_xid_errors{instance="n",gpu_index="0"}': "0x35 79x4"},
        [
            (
                {"instance": "app", "gpu_index": str(code), "severity": "warning"},
                f"GPU {code} of app reported XID {code}, which is usually the program's error.",
            )
            for code in (13, 31, 43, 45, 68, 109)
        ],
    ),
    "StepringNvlinkErrors": (
        {
            'nvidia_nvlink_errors{instance="n",gpu_index="0"}': "0+1x40",
            'DCGM_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL{instance="n",gpu="1"}': "0+1x40",
            'nvidia_nvlink_errors{instance="n",gpu_index="2"}': "5x40",
            'DCGM_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS{instance="n",gpu="3"}': "0+1x40",
        },
        [(GPU | {"gpu_index": gpu}, f"GPU {gpu} of n has NVLink errors.") for gpu in "013"],
    ),
    "StepringLinkErrors": (
        {
            'efa_rx_drops{instance="n",device="e0"}': "3x40",
            'efa_rdma_read_wr_err{instance="n",device="e0"}': "0+1x40",
            'node_infiniband_symbol_error_total{instance="n",device="i0"}': "0+1x40",
            'node_amazonefa_rx_drops{instance="n",device="reset"}': "9x35 0x4",
        },
        [({"instance": "n", "device": d}, f"{d} of n has errors or drops.") for d in ("e0", "i0")],
    ),
    "StepringExporterDown": (
        {
            'up{instance="n",job="dcgm"}': "0x40",
            'up{instance="n",job="node"}': "1x39 0",
            'up{instance="n",job="stepring"}': "0x40",
        },
        [({"instance": "n", "job": "dcgm"}, "The dcgm exporter of n does not answer.")],
    ),
    "StepringNodeSilent": (
        {'up{instance="n",job="node"}': "1x20", 'up{instance="m",job="node"}': "1x40"},
        [({"instance": "n", "job": "node"}, "n has stopped sending metrics.")],
    ),
}


def rules():
    return [
        rule for group in yaml.safe_load(alert_rules().text)["groups"] for rule in group["rules"]
    ]


def case_of(rule):
    series, firing = CASES[rule["alert"]]
    alerts = [
        {"exp_labels": rule["labels"] | labels, "exp_annotations": {"summary": summary}}
        for labels, summary in firing
    ]
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "alert_rule_test": [{"eval_time": "40m", "alertname": rule["alert"], "exp_alerts": alerts}],
    }


def test_each_alert_fires_for_its_trouble_and_for_nothing_else():
    promtool = require_program("promtool")
    assert {rule["alert"] for rule in rules()} == CASES.keys()
    Path("alerts.yaml").write_text(alert_rules().text)
    cases = {"rule_files": ["alerts.yaml"], "tests": [case_of(rule) for rule in rules()]}
    Path("cases.yaml").write_text(yaml.safe_dump(cases))
    run_command([promtool, "check", "rules", "--lint-fatal", "alerts.yaml"])
    run_command([promtool, "test", "rules", "cases.yaml"])


def test_the_alerts_name_only_device_series_that_a_job_gives():
    expressions = " ".join(rule["expr"] for rule in rules())
    names = re.findall(r"\b(?:nvidia|amd|efa|infiniband)_\w+", expressions)
    assert names
    assert [name for name in names if name not in METRICS and not is_link_error(name)] == []
