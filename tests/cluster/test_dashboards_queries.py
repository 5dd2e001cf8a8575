"""What the panels show of a history whose right answers are known, on a real Prometheus."""

import json
from collections import defaultdict

import pytest

from support.dashboards import Viewer, documents, panels, storage
from support.processes import require_program, run_command

START, STEP, LENGTH = 1_699_999_200, 60, 1200
ODD_NAME = r"llama-3.1 (8b)+[a|b]\d*"
DASHBOARDS = documents()


class History:
    def __init__(self):
        self.families = defaultdict(list)

    def add(self, name, value, since=0, until=LENGTH, **labels):
        """`value` is a number, or a function of the seconds since START."""
        pairs = ",".join(f"{key}={json.dumps(str(text))}" for key, text in labels.items())
        self.families[name] += (
            f"{name}{{{pairs}}} {value(at) if callable(value) else value} {START + at}\n"
            for at in range(since, until + 1, STEP)
        )

    def rank(self, batch_s, *span, **labels):
        """Its counters start from 0."""
        since = span[0] if span else 0
        self.add("stepring_running", 1, *span, **labels)
        self.add("stepring_events_total", 1, *span, **labels)
        self.add("stepring_span_seconds_total", lambda t: t - since, *span, span="BATCH", **labels)
        self.add(
            "stepring_spans_total", lambda t: (t - since) / batch_s, *span, span="BATCH", **labels
        )

    def figures(self, productive, downtime, *span, straggler=0, partial=0, **labels):
        net = (productive - straggler) / (productive + downtime)
        self.add("stepring_net_goodput_ratio", net, *span, **labels)
        self.add("stepring_net_goodput_partial", partial, *span, **labels)
        self.add("stepring_loss_seconds", downtime, *span, kind="downtime", **labels)
        self.add("stepring_loss_seconds", straggler, *span, kind="straggler", **labels)
        self.add("stepring_time_seconds", productive, *span, bucket="productive", **labels)
        self.add("stepring_time_seconds", downtime, *span, bucket="downtime", **labels)
        self.add("stepring_goodput_ratio", productive / (productive + downtime), *span, **labels)


def large_job(history):
    for rank in range(1000):
        labels = {"job_name": "large", "rank": rank, "instance": f"n{rank // 8}"}
        history.rank(2 if rank == 777 else 1, **labels)

        def used(at, rank=rank):  # at each moment other ranks lead, and 777 does so over all
            return 50 if rank == 777 else 90 if rank % 21 == at // STEP else 1

        history.add("rank_memory_used", used, **labels)


def moved_job(history):
    """It died on one node, whose textfile is still there, and went on from step 80 on another."""
    old = {"job_name": "moved", "instance": "old", "job": "node"}
    history.figures(500, 0, **old)
    history.add("training_fault_count", 0, **old)
    history.add("stepring_running", 0, rank=0, **old)
    history.add("stepring_step", 500, rank=0, **old)
    history.add("stepring_events_lost_total", 7, 0, 300, rank=0, reason="dropped", **old)
    for route in ("node", "stepring"):  # a textfile and a port
        new = {"job_name": "moved", "instance": "new", "job": route}
        history.figures(600, 400, 600, **new)
        history.add("training_fault_count", 1, 600, **new)
        history.rank(2, 600, rank=0, **new)
        history.add("stepring_step", 80, 600, rank=0, **new)
        history.add("stepring_events_lost_total", 2, 600, rank=0, reason="dropped", **new)


def other_jobs(history):
    for span in ((0, 540), (600, LENGTH)):
        history.rank(4, *span, job_name="reset", rank=0, instance="a")
    history.figures(90, 10, 0, 300, job_name="ended", instance="a")
    history.rank(1, 0, 300, job_name="ended", rank=0, instance="a")
    history.figures(95, 10, partial=1, job_name="served", instance="node")
    history.figures(90, 10, straggler=40, job_name="served", instance="serve")
    for name, lost in ((ODD_NAME, 3), ("a.b", 5), ("axb", 9)):
        history.figures(1, 1, job_name=name, instance="a")
        history.add("training_lost_step_count", lost, job_name=name, instance="a")
        history.rank(1, job_name=name, rank=0, instance="a")
    for observer in ("0", "serve"):
        for kind, active, severity in (("straggler", 1, 0.6), ("stall", 0, 0.9)):
            labels = {"job_name": "found", "observer": observer, "type": kind, "rank": 3}
            history.add("stepring_finding_active", active, **labels)
            history.add("stepring_finding_severity", severity, **labels)
            history.add("stepring_finding_cost_seconds", 30, **labels)
            history.add("stepring_finding_info", active, cause="gc", **labels)


def devices(history):
    for gpu in (0, 1):
        dcgm = {"instance": "n.1", "gpu": gpu, "UUID": f"GPU-{gpu}"}
        history.add("DCGM_FI_DEV_GPU_UTIL", 90, **dcgm)
        history.add("DCGM_FI_DEV_POWER_USAGE", 300, **dcgm)
        history.add("DCGM_FI_DEV_FB_USED", 1000, **dcgm)
        history.add("DCGM_FI_DEV_POWER_VIOLATION", 5, **dcgm)
        history.add("DCGM_FI_DEV_THERMAL_VIOLATION", lambda at, gpu=gpu: at * gpu, **dcgm)
        history.add("DCGM_FI_DEV_XID_ERRORS", 79 * gpu, **dcgm)
    # A job that was given the second GPU, and so calls it 0.
    history.add("nvidia_power_usage", 301, instance="n.1", gpu_index=0, gpu_uuid="GPU-1")
    history.add("nvidia_power_usage", 40, instance="nx1", gpu_index=0, gpu_uuid="GPU-2")
    history.add("amd_power", 5, instance="amd", gpu_index=0, gpu_uuid="3")
    port = {"instance": "n.1", "device": "rdmap0", "port": 1}
    for name, job in (("node_amazonefa_{}_total", "efa"), ("efa_{}", "a"), ("efa_{}", "b")):
        history.add(name.format("tx_bytes"), lambda at: 100 * at, job=job, **port)
        history.add(name.format("rx_drops"), lambda at: 2 * at, job=job, **port)
        history.add(name.format("retrans_pkts"), lambda at: 3 * at, job=job, **port)
    history.add("infiniband_port_xmit_data", lambda at: 7 * at, instance="ib", device="mlx5_0")


def hosts(history):
    for host, since, idle in (*((f"busy{n}", 0, 0.5) for n in range(5)), ("joined", 1020, 0.9)):
        labels = {"since": since, "instance": host}
        history.add("node_time_seconds", lambda at: START + at, **labels)
        history.add(
            "node_cpu_seconds_total", lambda at, idle=idle: 1e5 + at * idle, mode="idle", **labels
        )


def slurm(history):
    """Pending jobs have their total, as in new exporters, and running jobs do not, as in old."""
    for head in ("head", "backup"):
        for partition, features, nodes in (("gpu", "a", 4), ("gpu", "b", 8), ("all", "c", 20)):
            labels = {"instance": head, "partition": partition}
            history.add("slurm_nodes_alloc", nodes, active_feature_set=features, **labels)
            history.add("slurm_queue_running", 2, user=features, **labels)
            history.add("slurm_queue_pending", 3, user=features, reason="Priority", **labels)
        history.add("slurm_jobs_pending", 7, instance=head)  # some wait in two partitions


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    history, directory = History(), tmp_path_factory.mktemp("history")
    for write in (large_job, moved_job, other_jobs, devices, hosts, slurm):
        write(history)
    text = directory / "history.txt"
    text.write_text("".join(map("".join, history.families.values())) + "# EOF\n")
    load = (require_program("promtool"), "tsdb", "create-blocks-from", "openmetrics")
    run_command([*load, text, directory / "data"])
    with storage(directory) as url:
        yield url


@pytest.fixture
def shown(url):
    def shown(dashboard, title, kind=None, **choices):
        found = (each for each in panels(DASHBOARDS[dashboard]) if each["title"] == title)
        (panel,) = (each for each in found if kind in (None, each["type"]))
        return Viewer(url, START, START + LENGTH, STEP, **choices).lines(panel)

    return shown


def last(lines):
    return {legend: pytest.approx(values[-1]) for legend, values in lines.items()}


def figure(lines):
    (value,) = last(lines).values()
    return value


def test_no_panel_of_a_thousand_ranks_has_more_than_five_lines(url):
    viewer = Viewer(url, START, START + LENGTH, STEP, "large")
    counts = [len(viewer.lines(panel)) for panel in panels(DASHBOARDS["performance"])]
    assert max(counts) == 5


def test_the_one_odd_rank_of_a_thousand_is_shown(shown):
    slowest = last(shown("performance", "Ranks with the longest batches", job="large"))
    assert slowest["rank 777"] == 2
    assert "rank 777" in shown("performance", "Largest ranks: memory", job="large")
    across = last(shown("performance", "Mean batch time", job="large"))
    assert across == {"highest": 2, "median": 1, "lowest": 1}


def test_choosing_hosts_leaves_their_ranks(shown):
    assert figure(shown("performance", "Ranks running", job="large", hosts=["n1", "n12"])) == 16


def test_a_job_that_moved_is_shown_as_its_new_node_has_it(shown):
    assert figure(shown("health", "Net goodput", job="moved")) == 0.6
    assert figure(shown("health", "Wall time", job="moved")) == 1000
    assert figure(shown("health", "Lost to restarts", job="moved")) == 400
    assert figure(shown("performance", "Step", "stat", job="moved")) == 80
    shares = last(shown("health", "Share of wall time so far", job="moved"))
    assert shares == {"productive": 0.6, "downtime": 0.4}


def test_losses_come_from_a_source_that_compared_all_ranks_though_it_is_behind(shown):
    assert figure(shown("performance", "Net goodput", job="served")) == 0.5
    shares = last(shown("health", "Share of wall time lost so far", job="served"))
    assert shares.keys() == {"straggler", "downtime"}
    assert shares["straggler"] == pytest.approx(0.4, abs=0.02)


def test_what_comes_by_two_routes_is_counted_once(shown):
    assert figure(shown("health", "Faults", job="moved")) == 1
    assert figure(shown("health", "Ranks running", job="moved")) == 1
    assert figure(shown("performance", "Batches a second", "stat", job="moved")) == 0.5


def test_events_lost_on_an_earlier_node_still_count(shown):
    assert figure(shown("health", "Events lost", job="moved")) == 7 + 2


def test_counters_that_start_again_make_no_spike(shown):
    times = shown("performance", "Mean batch time", job="reset")["highest"]
    assert times == pytest.approx([4] * (LENGTH // STEP))
    assert max(shown("performance", "Batches a second", "timeseries", job="reset")["highest"]) < 0.3


def test_a_job_that_has_ended_keeps_its_figures_but_does_not_seem_to_run(shown):
    assert figure(shown("health", "Net goodput", job="ended")) == 0.9
    assert shown("health", "Ranks running", job="ended") == {}


@pytest.mark.parametrize(("job", "lost"), [(ODD_NAME, 3), ("a.b", 5)])
def test_the_name_of_a_job_is_not_a_pattern(url, shown, job, lost):
    viewer = Viewer(url, START, START + LENGTH, STEP, job)
    _, jobs, hosts = DASHBOARDS["health"]["templating"]["list"]
    assert not {"multi", "includeAll"} & jobs.keys()  # or Grafana would escape it as a pattern
    assert job in viewer.choices(jobs)
    assert viewer.choices(hosts) == ["a"]
    assert figure(shown("health", "Lost steps", job=job)) == lost


def test_a_finding_of_two_observers_is_one_row_and_a_past_one_is_not_current(shown):
    assert last(shown("health", "Current findings", job="found")) == {"3 straggler": 0.6}
    assert last(shown("health", "Causes and frames", job="found")) == {"gc 3 straggler": 0.6}
    costs = last(shown("health", "Costliest findings", job="found"))
    assert costs == {"3 straggler": 30, "3 stall": 30}


def test_each_gpu_counts_once_whoever_reports_it(shown):
    assert figure(shown("nodes", "Power")) == 300 + 300 + 40 + 5
    assert figure(shown("nodes", "Power", hosts=["n.1"])) == 600


def test_the_fields_of_dcgm_are_read_in_their_own_units(shown):
    assert last(shown("nodes", "GPU memory used"))["median"] == 1000 * 2**20 / 1e9
    assert last(shown("nodes", "Throttled GPUs")) == {"n.1": 1}
    assert last(shown("nodes", "Last XID error")) == {"1 GPU-1 n.1": 79}


def test_each_port_counts_once_whoever_reports_it(shown):
    sent = last(shown("nodes", "Link traffic sent"))
    assert (sent["highest"], sent["lowest"]) == (100, 7)
    assert last(shown("nodes", "Link errors a second")) == {"rx_drops": 2, "retrans_pkts": 3}
    assert last(shown("nodes", "Links with most errors")) == {"n.1 rdmap0": 5}


def test_slurms_series_are_summed_but_not_over_partitions_or_controllers(shown):
    assert last(shown("nodes", "Slurm nodes")) == {"gpu alloc": 12, "all alloc": 20}
    assert last(shown("nodes", "Slurm jobs")) == {"running": 6, "pending": 7}


def test_an_idle_host_that_joined_late_does_not_seem_busy(shown):
    assert "joined" not in shown("nodes", "Busiest hosts: CPU")
    assert shown("nodes", "Busiest hosts: CPU", hosts=["joined"]) == {
        "joined": pytest.approx([0.1] * 3)
    }
