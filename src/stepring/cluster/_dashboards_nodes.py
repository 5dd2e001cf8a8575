"""The dashboard of the nodes: GPUs, links, hosts and Slurm."""

from collections.abc import Callable

from stepring.cluster._dashboards_panels import (
    ANY_IS_BAD,
    ANY_IS_ODD,
    Dashboard,
    Thresholds,
    graph,
    stat,
    table,
)
from stepring.cluster._dashboards_queries import HOST, extremes, mean, peak, rate, spread
from stepring.model import LINK_COUNTERS, is_link_error

_GPU = "{{instance}} GPU {{gpu_index}}"
_NODE = "{{instance}}"
_HEAT: Thresholds = {None: "green", 80: "orange", 87: "red"}
_FULL: Thresholds = {None: "green", 0.9: "red"}


def _on(name: str, *matchers: str) -> str:
    return f"{name}{{{', '.join((HOST, *matchers))}}}"


def _dcgm(field: str, over: Callable[[str], str]) -> str:
    return over(_on(f"DCGM_FI_DEV_{field}"))


def _gpus(dcgm: str, over: Callable[[str], str], *ours: str) -> str:
    """One series for each GPU: the DCGM exporter's if there is one, else stepring's.

    They are matched by UUID, since a job that is given some of a node's GPUs counts from 0.
    """
    for label, theirs in (("gpu_index", "gpu"), ("gpu_uuid", "UUID")):
        dcgm = f'label_replace({dcgm}, "{label}", "$1", "{theirs}", "(.*)")'
    own = " or ".join(over(_on(name)) for name in ours)
    one = "max by (instance, gpu_index, gpu_uuid)"
    return f"({one} ({dcgm}) or on (gpu_uuid) {one} ({own}))"


def _link(platform: str, counter: str) -> str:
    """From stepring, or from the EFA exporter, to whose names a Collector may add `_total`."""
    prefix = "(node_amazon)?efa" if platform == "efa" else platform
    return rate(_on("", f'__name__=~"{prefix}_{counter}(_total)?"'))


def _traffic(efa: str, infiniband: str, node_exporter: str) -> str:
    """Two jobs on a node, and an exporter beside them, all read the same counters."""
    theirs = rate(_on(f"node_infiniband_port_data_{node_exporter}_bytes_total"))
    ports = f"{_link('efa', efa)} or {_link('infiniband', infiniband)} or {theirs}"
    return f"sum by (instance) (max by (instance, device, port) ({ports}))"


def _link_errors() -> str:
    # One selector for all would not do: `rate` drops the names that tell the counters apart.
    each = (
        f'label_replace({_link(platform, counter)}, "counter", "{counter}", "", "")'
        for platform, counters in LINK_COUNTERS.items()
        for counter in counters
        if is_link_error(f"{platform}_{counter}")
    )
    return f"max by (instance, device, port, counter) ({' or '.join(each)})"


def _of_hosts(query: str) -> dict[str, str]:
    return {_NODE: extremes(query, "instance")}


def _host_rate(name: str, *matchers: str) -> str:
    return f"sum by (instance) ({rate(_on(name, *matchers))})"


def _slurm_nodes(state: str) -> str:
    """The exporter divides a partition by its nodes' features. Two controllers may report."""
    return f"max by (partition) (sum by (instance, partition) (slurm_nodes_{state}))"


def _slurm_jobs(state: str) -> str:
    """Older exporters have no total, only a series for each user, partition and reason."""
    return f"max(slurm_jobs_{state}) or max(sum by (instance) (slurm_queue_{state}))"


_BUSY = _gpus(_dcgm("GPU_UTIL", mean), mean, "nvidia_gpu_utilization", "amd_gfx_activity")
_POWER = _gpus(_dcgm("POWER_USAGE", mean), mean, "nvidia_power_usage", "amd_power")
_HOT = _gpus(_dcgm("GPU_TEMP", peak), peak, "nvidia_temperature", "amd_temperature")
_CLOCK = _gpus(_dcgm("SM_CLOCK", mean), mean, "nvidia_sm_clock")
_MEMORY = _gpus(
    f"{_dcgm('FB_USED', peak)} * 1.048576e-3", peak, "nvidia_memory_used", "amd_memory_used"
)
_THROTTLED = _gpus(
    f"({_dcgm('THERMAL_VIOLATION', rate)} + {_dcgm('POWER_VIOLATION', rate)}) > bool 0",
    *(peak, "nvidia_throttle_status", "amd_throttle_status"),
)
_REPLAYS = _gpus(_dcgm("PCIE_REPLAY_COUNTER", rate), rate, "nvidia_pcie_replay_counter")
_XID = _gpus(_dcgm("XID_ERRORS", str), str, "nvidia_xid_errors")
_ERRORS = _link_errors()

_IDLE = _on("node_cpu_seconds_total", 'mode="idle"')
# Over the time for which the host reported: a new one would otherwise seem busy before it came.
_SEEN = f"max by (instance) ({rate(_on('node_time_seconds'))})"
_CPU = f"clamp_min(1 - avg by (instance) ({rate(_IDLE)}) / {_SEEN}, 0)"
_FREE = f"{mean(_on('node_memory_MemAvailable_bytes'))} / {mean(_on('node_memory_MemTotal_bytes'))}"
_RAM = f"max by (instance) (1 - {_FREE})"
_SPACE = (
    f"max by (instance, mountpoint) (1 - {mean(_on('node_filesystem_avail_bytes'))}"
    f" / ({mean(_on('node_filesystem_size_bytes'))} > 0)"
    f" and {mean(_on('node_filesystem_readonly'))} == 0)"
)
_DISKS = 'device!~"dm-.*|md.*"'  # whose bytes are also those of the disks beneath
_NETWORK = 'device!~"lo|veth.*|docker.*"'

# fmt: off
NODES = Dashboard(
    "nodes", "Nodes", "GPUs, links, hosts and Slurm, whichever jobs they run.",
    {"host": 'label_values({__name__=~"node_uname_info|stepring_running|DCGM_FI_DEV_GPU_UTIL"},'
             " instance)"},
    {
        "GPUs": [[
            stat("GPUs", "none", "Those that report. Without DCGM, only while a job runs.",
                 f"count({_BUSY})", now=True),
            stat("Utilisation", "percent", "The mean of all GPUs.", f"avg({_BUSY})", now=True),
            stat("Power", "watt", "The sum of all GPUs.", f"sum({_POWER})", now=True),
            stat("Hottest", "celsius", "Limits differ by model.", f"max({_HOT})", _HEAT, now=True),
            stat("Throttled", "none", "GPUs that were lately slowed for power or heat.",
                 f"sum({_THROTTLED})", ANY_IS_ODD, now=True),
        ], [
            graph("GPU utilisation", "percent",
                  "Across the GPUs. One that waits in a collective counts as busy.", spread(_BUSY)),
            graph("GPU power", "watt", "Across the GPUs. It falls while they wait.",
                  spread(_POWER)),
            graph("GPU memory used", "decgbytes", "Across the GPUs.", spread(_MEMORY)),
        ], [
            graph("Least busy GPUs", "percent", "The bottom five.",
                  {_GPU: extremes(_BUSY, "gpu_uuid", "bottomk")}),
            graph("Hottest GPUs", "celsius", "The top five.",
                  {_GPU: extremes(_HOT, "gpu_uuid")}, _HEAT),
            graph("Slowest SM clocks", "rotmhz", "The bottom five. NVIDIA only.",
                  {_GPU: extremes(_CLOCK, "gpu_uuid", "bottomk")}),
        ], [
            graph("Throttled GPUs", "none", "How many were slowed, on the top five hosts.",
                  _of_hosts(f"sum by (instance) ({_THROTTLED})")),
            graph("PCIe replays a second", "short", "The top five. NVIDIA only.",
                  {_GPU: extremes(_REPLAYS, "gpu_uuid")}),
            table("Last XID error", "none", "The code of each GPU's last error, from DCGM.",
                  f"{_XID} > 0", "XID", "there has been none"),
        ]],
        "Links: EFA and InfiniBand": [[
            graph("Link traffic sent", "Bps", "Across the hosts.",
                  spread(_traffic("tx_bytes", "port_xmit_data", "transmitted"))),
            graph("Link traffic received", "Bps", "Across the hosts.",
                  spread(_traffic("rx_bytes", "port_rcv_data", "received"))),
        ], [
            graph("Link errors a second", "short", "Errors, drops and retransmissions.",
                  {"{{counter}}": f"sum by (counter) ({_ERRORS})"}),
            graph("Links with most errors", "short", "The top five devices, in errors a second.",
                  {"{{instance}} {{device}}":
                   extremes(f"sum by (instance, device) ({_ERRORS})", "instance, device")}),
        ]],
        "Hosts": [[
            stat("Hosts", "none", "Those whose node exporter reports.",
                 f"count(max by (instance) ({_on('node_uname_info')}))", now=True),
            stat("Mean CPU", "percentunit", "Of all hosts.", f"avg({_CPU})", now=True),
            stat("Most memory used", "percentunit", "Of any host.", f"max({_RAM})", _FULL,
                 now=True),
            stat("Out-of-memory kills", "none", "Processes killed in the time range.",
                 f"round(sum(increase({_on('node_vmstat_oom_kill')}[$__range])))", ANY_IS_BAD,
                 now=True),
        ], [
            graph("Busiest hosts: CPU", "percentunit", "The top five.", _of_hosts(_CPU)),
            graph("Fullest hosts: memory", "percentunit",
                  "The top five. Cache that can be freed counts as free.", _of_hosts(_RAM), _FULL),
            graph("Fullest file systems", "percentunit", "The top five that can be written.",
                  {"{{instance}} {{mountpoint}}": extremes(_SPACE, "instance, mountpoint")}, _FULL),
        ], [
            graph("Busiest hosts: disk reads", "Bps", "The top five. Local disks only.",
                  _of_hosts(_host_rate("node_disk_read_bytes_total", _DISKS))),
            graph("Busiest hosts: disk writes", "Bps", "The top five. Local disks only.",
                  _of_hosts(_host_rate("node_disk_written_bytes_total", _DISKS))),
            graph("Busiest hosts: network", "Bps", "The top five, in bytes received. Without RDMA.",
                  _of_hosts(_host_rate("node_network_receive_bytes_total", _NETWORK))),
        ]],
        "Slurm": [[
            graph("Slurm nodes", "none", "By state, and by partition, which can overlap.",
                  {"{{partition}} " + state: _slurm_nodes(state)
                   for state in ("alloc", "mix", "idle", "drain", "down")}),
            graph("Slurm GPUs", "none", "Of the whole cluster.",
                  {state: f"max(slurm_gpus_{state})" for state in ("alloc", "idle", "total")}),
            graph("Slurm jobs", "none", "Of the whole cluster.",
                  {state: _slurm_jobs(state) for state in ("running", "pending")}),
        ]],
    },
)
# fmt: on
