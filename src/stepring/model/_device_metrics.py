"""The names and units of device readings. They carry the vendor, whose values are its own."""

from typing import Literal, NamedTuple


class Metric(NamedTuple):
    unit: str
    help: str
    # A counter is a total, of which only the rise has meaning. A code is never averaged.
    kind: Literal["gauge", "counter", "code"] = "gauge"


METRICS: dict[str, Metric] = {
    "nvidia_power_usage": Metric("W", "Power drawn by the GPU"),
    "nvidia_energy_consumption": Metric("MJ", "Energy used by the GPU", "counter"),
    "nvidia_gpu_utilization": Metric("%", "Share of time with a kernel running"),
    "nvidia_memory_utilization": Metric("%", "Share of time with memory being read or written"),
    "nvidia_memory_used": Metric("GB", "GPU memory in use"),
    "nvidia_temperature": Metric("°C", "Temperature of the GPU"),
    "nvidia_sm_utilization": Metric("%", "Activity of the streaming multiprocessors"),
    "nvidia_sm_clock": Metric("MHz", "Clock of the streaming multiprocessors"),
    "nvidia_encoder_utilization": Metric("%", "Activity of the video encoder"),
    "nvidia_decoder_utilization": Metric("%", "Activity of the video decoder"),
    "nvidia_jpg_utilization": Metric("%", "Activity of the JPEG decoder"),
    "nvidia_xid_errors": Metric("code", "Code of the last XID error", "code"),
    "nvidia_power_violation": Metric("µs", "Time slowed by the power limit", "counter"),
    "nvidia_thermal_violation": Metric("µs", "Time slowed by heat", "counter"),
    "nvidia_throttle_status": Metric("", "1 while slowed for power, for heat or by hardware"),
    "nvidia_pcie_replay_counter": Metric("count", "PCIe packets sent again", "counter"),
    "nvidia_nvlink_errors": Metric("count", "NVLink errors, replays and recoveries", "counter"),
    "amd_power": Metric("W", "Power drawn by the GPU's socket"),
    "amd_energy_consumption": Metric("MJ", "Energy used by the GPU", "counter"),
    "amd_gfx_activity": Metric("%", "Activity of the graphics and compute engine"),
    "amd_umc_activity": Metric("%", "Activity of the memory controller"),
    "amd_mm_activity": Metric("%", "Activity of the multimedia engine"),
    "amd_memory_used": Metric("GB", "GPU memory in use"),
    "amd_temperature": Metric("°C", "Junction temperature of the GPU"),
    "amd_ecc_uncorrectable": Metric("count", "Memory errors that ECC could not correct", "counter"),
    "amd_throttle_status": Metric("", "1 while the GPU is slowed"),
    "rank_cpu_utilization": Metric("%", "CPU used by a rank and its children; 100 is one core"),
    "rank_memory_used": Metric("GB", "Memory resident in a rank and its children"),
    "rank_read_bytes": Metric("bytes", "Read from storage by a rank and its children", "counter"),
    "rank_write_bytes": Metric("bytes", "Written to storage by a rank and its children", "counter"),
    "rank_read_calls": Metric("count", "Read calls of a rank and its children", "counter"),
    "rank_write_calls": Metric("count", "Write calls of a rank and its children", "counter"),
    "rank_read_call_bytes": Metric("bytes", "Moved by read calls, cached or not", "counter"),
    "rank_write_call_bytes": Metric("bytes", "Moved by write calls, stored or not", "counter"),
    "rank_major_faults": Metric("count", "Page faults that had to read storage", "counter"),
    "rank_cpu_run": Metric("s", "Time that the training thread ran", "counter"),
    "rank_cpu_wait": Metric("s", "Time that the training thread waited for a CPU", "counter"),
    "rank_io_wait": Metric("s", "Time that the training thread waited for block I/O", "counter"),
    "rank_storage_wait": Metric("s", "Estimated uninterruptible sleep of that thread", "counter"),
    "rank_cpu_cores": Metric("cores", "CPUs on which the training thread may run"),
    "rank_cpu_quota": Metric("cores", "The tightest CPU quota of a rank's cgroups"),
    "rank_cpu_throttled": Metric("s", "Time that a quota held back a rank's cgroup", "counter"),
    "rank_cpu_pressure": Metric("s", "Time that some task waited for a CPU", "counter"),
    "rank_memory_pressure": Metric("s", "Time that some task waited for memory", "counter"),
    "rank_io_pressure": Metric("s", "Time that some task waited for I/O", "counter"),
    "rank_memory_limit": Metric("GB", "Memory of the cgroup, or host, that has least free"),
    "rank_memory_free": Metric("GB", "Memory left under that limit; cached files count as free"),
    "rank_oom_kills": Metric("count", "Processes of a rank's cgroup killed for memory", "counter"),
    "rank_disk_free_run": Metric("GB", "Space left where the run directory is"),
    "rank_disk_free_cwd": Metric("GB", "Space left in a rank's working directory"),
    "rank_disk_free_checkpoint": Metric("GB", "Space left where the last checkpoint went"),
    "rank_disk_free_shm": Metric("GB", "Space left in /dev/shm"),
}

# The DCGM fields that add up to nvidia_nvlink_errors: four up to NVLink 4, and then NVLink 5's.
DCGM_NVLINK_ERRORS: dict[str, str] = {
    f"DCGM_FI_DEV_NVLINK_{name}": text
    for name, text in {
        "CRC_FLIT_ERROR_COUNT_TOTAL": "CRC errors in NVLink flow control",
        "CRC_DATA_ERROR_COUNT_TOTAL": "CRC errors in NVLink data",
        "REPLAY_ERROR_COUNT_TOTAL": "NVLink packets sent again",
        "RECOVERY_ERROR_COUNT_TOTAL": "Times that an NVLink had to recover",
        "COUNT_RX_MALFORMED_PACKET_ERRORS": "Malformed NVLink 5 packets",
        "COUNT_RX_BUFFER_OVERRUN_ERRORS": "NVLink 5 packets that found no room",
        "COUNT_RX_ERRORS": "NVLink 5 packets that came with errors",
        "COUNT_RX_REMOTE_ERRORS": "NVLink 5 packets that the sender marked as bad",
        "COUNT_RX_GENERAL_ERRORS": "NVLink 5 packets with a wrong header",
        "COUNT_LOCAL_LINK_INTEGRITY_ERRORS": "Times that an NVLink 5 had too many errors",
        "COUNT_TX_DISCARDS": "NVLink 5 packets dropped before sending",
        "COUNT_LINK_RECOVERY_EVENTS": "Times that an NVLink 5 had to recover",
    }.items()
}

# Accepted on input, and never written.
OLD_NAMES: dict[str, str] = {
    "gpu_power_usage": "nvidia_power_usage",
    "energy_consumption": "nvidia_energy_consumption",
    "gpu_utilization": "nvidia_gpu_utilization",
    "mem_utilization": "nvidia_memory_utilization",
    "gpu_memory_used": "nvidia_memory_used",
    "gpu_temperature": "nvidia_temperature",
    "sm_utilization": "nvidia_sm_utilization",
    "encoder_utilization": "nvidia_encoder_utilization",
    "decoder_utilization": "nvidia_decoder_utilization",
    "jpg_utilization": "nvidia_jpg_utilization",
    "xid_errors": "nvidia_xid_errors",
    "power_violation": "nvidia_power_violation",
}

# The counters of a port that are sampled, by their file names in sysfs. A card has a hundred more.
_TRAFFIC = {
    "efa": {
        **dict.fromkeys(("tx_bytes", "rx_bytes", "rdma_read_bytes", "rdma_write_bytes"), "bytes"),
        **dict.fromkeys(("tx_pkts", "rx_pkts"), "count"),
    },
    "infiniband": {
        **dict.fromkeys(("port_xmit_data", "port_rcv_data"), "bytes"),
        **dict.fromkeys(("port_xmit_packets", "port_rcv_packets", "port_xmit_wait"), "count"),
    },
}
_ERRORS = {
    "efa": (
        "rx_drops",
        "rdma_read_wr_err",
        "rdma_write_wr_err",
        "retrans_pkts",
        "retrans_timeout_events",
        "unresponsive_remote_events",
        "impaired_remote_conn_events",
    ),
    "infiniband": (
        "symbol_error",
        "link_downed",
        "link_error_recovery",
        "local_link_integrity_errors",
        "excessive_buffer_overrun_errors",
        "port_rcv_errors",
        "port_rcv_remote_physical_errors",
        "port_xmit_discards",
        "local_ack_timeout_err",
        "packet_seq_err",
        "out_of_sequence",
        "out_of_buffer",
        "roce_adp_retrans",
    ),
}
LINK_COUNTERS: dict[str, dict[str, str]] = {  # platform -> counter -> unit
    platform: traffic | dict.fromkeys(_ERRORS[platform], "count")
    for platform, traffic in _TRAFFIC.items()
}

ENERGY = ("nvidia_energy_consumption", "amd_energy_consumption")
POWER = ("nvidia_power_usage", "amd_power")


def describe(name: str) -> Metric:
    """What an old or new name measures. A name that is not known is a gauge with no unit."""
    name = OLD_NAMES.get(name, name)
    if name in METRICS:
        return METRICS[name]
    platform, _, counter = name.partition("_")
    if platform in LINK_COUNTERS:
        unit = LINK_COUNTERS[platform].get(counter, "count")
        return Metric(unit, f"The port's {counter} counter", "counter")
    return Metric("", name)


def is_link_error(name: str) -> bool:
    """Whether `name` counts the errors, drops or retransmissions of a network port."""
    platform, _, counter = name.partition("_")
    return counter in _ERRORS.get(platform, ())
