"""The settings of the node exporter and the DCGM exporter."""

from stepring.cluster._documents import Document
from stepring.cluster._plan import LOOPBACK, Plan
from stepring.model import DCGM_NVLINK_ERRORS

_ADVANCED_COLLECTORS = (
    *("cgroups", "ksmd", "meminfo_numa", "ethtool"),
    *("mountstats", "network_route", "processes", "tcpstat"),
)

# The exporter reads these as CSV, so a help text has no comma.
_BASIC_FIELDS = """\
DCGM_FI_DEV_SM_CLOCK, gauge, Clock of the multiprocessors (in MHz).
DCGM_FI_DEV_MEM_CLOCK, gauge, Clock of the memory (in MHz).
DCGM_FI_DEV_GPU_TEMP, gauge, Temperature of the GPU (in C).
DCGM_FI_DEV_MEMORY_TEMP, gauge, Temperature of the memory (in C).
DCGM_FI_DEV_POWER_USAGE, gauge, Power being drawn (in W).
DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION, counter, Energy used so far (in mJ).
DCGM_FI_DEV_GPU_UTIL, gauge, Time with a kernel running (in %).
DCGM_FI_DEV_MEM_COPY_UTIL, gauge, Time with memory being read or written (in %).
DCGM_FI_DEV_ENC_UTIL, gauge, Use of the encoder (in %).
DCGM_FI_DEV_DEC_UTIL, gauge, Use of the decoder (in %).
DCGM_FI_DEV_FB_FREE, gauge, Free memory (in MiB).
DCGM_FI_DEV_FB_USED, gauge, Used memory (in MiB).
DCGM_FI_DEV_XID_ERRORS, gauge, Code of the latest XID error.
DCGM_FI_DEV_PCIE_REPLAY_COUNTER, counter, PCIe packets sent again.
DCGM_FI_PROF_PCIE_TX_BYTES, gauge, Rate of sending over PCIe (in B/s).
DCGM_FI_PROF_PCIE_RX_BYTES, gauge, Rate of receiving over PCIe (in B/s).
DCGM_FI_DEV_POWER_VIOLATION, counter, Time slowed by the power limit.
DCGM_FI_DEV_THERMAL_VIOLATION, counter, Time slowed by heat.
DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL, counter, Traffic on all NVLinks.
DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS, counter, Memory rows replaced after correctable errors.
DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS, counter, Memory rows replaced after uncorrectable errors.
DCGM_FI_DEV_ROW_REMAP_FAILURE, gauge, 1 if a memory row could not be replaced.
DCGM_FI_PROF_GR_ENGINE_ACTIVE, gauge, Share of time with the graphics engine busy.
DCGM_FI_PROF_PIPE_TENSOR_ACTIVE, gauge, Share of cycles with the tensor cores busy.
DCGM_FI_PROF_DRAM_ACTIVE, gauge, Share of cycles with the memory interface busy.
"""
_ADVANCED_FIELDS = """\
DCGM_FI_DEV_SYNC_BOOST_VIOLATION, counter, Time slowed by sync boost.
DCGM_FI_DEV_BOARD_LIMIT_VIOLATION, counter, Time slowed by the board's limit.
DCGM_FI_DEV_LOW_UTIL_VIOLATION, counter, Time slowed for lack of work.
DCGM_FI_DEV_RELIABILITY_VIOLATION, counter, Time slowed by the reliability limit.
DCGM_FI_DEV_ECC_SBE_VOL_TOTAL, counter, Single-bit ECC errors since the driver was loaded.
DCGM_FI_DEV_ECC_DBE_VOL_TOTAL, counter, Double-bit ECC errors since the driver was loaded.
DCGM_FI_DEV_ECC_SBE_AGG_TOTAL, counter, Single-bit ECC errors in the GPU's life.
DCGM_FI_DEV_ECC_DBE_AGG_TOTAL, counter, Double-bit ECC errors in the GPU's life.
DCGM_FI_DEV_RETIRED_SBE, counter, Pages retired after single-bit errors.
DCGM_FI_DEV_RETIRED_DBE, counter, Pages retired after double-bit errors.
DCGM_FI_DEV_RETIRED_PENDING, counter, Pages that wait to be retired.
DCGM_FI_PROF_SM_ACTIVE, gauge, Share of cycles with a warp on a multiprocessor.
DCGM_FI_PROF_SM_OCCUPANCY, gauge, Resident warps as a share of the most possible.
DCGM_FI_PROF_PIPE_FP64_ACTIVE, gauge, Share of cycles with the FP64 pipes busy.
DCGM_FI_PROF_PIPE_FP32_ACTIVE, gauge, Share of cycles with the FP32 pipes busy.
DCGM_FI_PROF_PIPE_FP16_ACTIVE, gauge, Share of cycles with the FP16 pipes busy.
""" + "".join(f"{field}, counter, {text}.\n" for field, text in DCGM_NVLINK_ERRORS.items())


def exporter_settings(plan: Plan) -> list[Document]:
    flags = [f"--web.listen-address={LOOPBACK}:{plan.ports['node']}"]
    if plan.advanced:
        flags += [f"--collector.{name}" for name in _ADVANCED_COLLECTORS]
    documents = [
        Document("node-exporter.env", "Node exporter's flags", f'ARGS="{" ".join(flags)}"\n')
    ]
    if "dcgm" in plan.exporters:
        fields = _BASIC_FIELDS + (_ADVANCED_FIELDS if plan.advanced else "")
        text = "# field, type, help\n" + fields
        documents.append(Document("dcgm-counters.csv", "DCGM exporter's fields", text))
    return documents
