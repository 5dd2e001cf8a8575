"""What findings and rules make of the devices' samples."""

import pytest

import stepring
from stepring import _core
from stepring.model._device_metrics import describe
from support.ddp import Job
from support.jobs import T0

COOL = {"nvidia_temperature": 60, "nvidia_throttle_status": 0, "efa_rx_drops": 7}


def write_run(path, reading):
    """Rank 1 of 3 is slow from step 100, at 10 s. `reading(rank, second)` gives what differs."""
    job = Job(path, 3, about={"stepring.visible_devices": "0"})
    job.train(range(200), lambda r, step, p: 0.03 * (r == 1 and p == "FORWARD" and step >= 100))
    job.finish()
    for rank in range(3):
        host = {"hostname": f"node-{rank}"}
        about = {"host.name": f"node-{rank}", ".longest_gap_ns": str(5 * 10**9)}
        appender = _core.Appender(str(path / "samples"), f"{rank + 1:x}" * 20, about, 1 << 30)
        for name in COOL:
            unit, _, kind = describe(name)
            appender.add(T0, "METRIC", None, {"name": name, "unit": unit, "kind": kind})
        for second in range(25):
            values, now = COOL | reading(rank, second), T0 + second * 10**9
            link = {"platform": "efa", "device": "rdmap0", "port": "1"}
            link["efa_rx_drops"] = values.pop("efa_rx_drops")
            gpu = {"platform": "nvidia", "gpu_index": "0", "gpu_uuid": f"GPU-{rank}"}
            appender.add(now, "gpu", None, host | gpu | values, sample=True)
            appender.add(now, "link", None, host | link, sample=True)
        appender.commit()


def hot(rank, second):
    return {"nvidia_temperature": 88, "nvidia_throttle_status": 1} if rank == 1 else {}


@pytest.mark.parametrize(
    ("reading", "symptoms", "words"),
    [
        (hot, ["throttling", "heat"], "throttled for 100% of the time, and its GPU was at 88 °C."),
        (lambda r, s: {"efa_rx_drops": 7 + s * (r == 1)}, ["link_errors"], "its links had"),
        (lambda r, s: hot(r, s) if s < 9 else {}, [], "a step."),  # before it was slow
        (lambda r, s: hot(1, s), [], "a step."),  # as all are
        (lambda r, s: {"efa_rx_drops": 7 + s}, [], "a step."),
        (lambda r, s: hot(r + 1, s), [], "a step."),  # another rank's
    ],
)
def test_a_straggler_cites_what_set_its_devices_apart_at_the_time(
    tmp_path, reading, symptoms, words
):
    write_run(tmp_path, reading)
    finding = stepring.open_run(tmp_path).report()["findings"][0]
    assert (finding["type"], finding["rank"], finding["symptoms"]) == ("straggler", 1, symptoms)
    assert words in finding["summary"]
    assert finding["cause"] == ("throttling" if "throttling" in symptoms else None)


@pytest.mark.parametrize("name", ["nvidia_temperature", "gpu_temperature"])
@pytest.mark.parametrize(("scope", "ranks"), [("rank", [1]), ("window", [])])
def test_a_rule_reads_a_device_by_its_new_or_old_name(tmp_path, name, scope, ranks):
    write_run(tmp_path, hot)
    (rules := tmp_path / "rules.yaml").write_text(
        f"rules: [{{id: hot, scope: {scope}, when: {name} > 85}}]"
    )
    found = stepring.open_run(tmp_path, rules=rules).report()["findings"]
    assert [(f["ranks"], f["evidence"]) for f in found if f["type"] == "hot"] == [
        (ranks, {name: 88})
    ]
