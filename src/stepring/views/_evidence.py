"""A finding's evidence, in a reader's words. docs/rules.md has the metrics' exact meanings."""

from typing import NamedTuple

from stepring._words import in_unit, plain
from stepring.model.report import Finding

_LABELS = {
    "steps": "Steps in the window",
    "step_s": "Median step",
    "window_s": "Length of the window",
    "cause_share": "Share that the cause explains",
    "hang_s": "Time with no progress",
    "limit_s": "Longest pause that is usual there",
    "waiting_ranks": "Ranks that wait",
    "absent_ranks": "Ranks absent from the collective",
    "nonfinite_values": "Losses in a row that were not finite",
    "nonfinite_steps": "Steps since the first of them",
    "nonfinite_s": "Time since the first of them",
    "loss_at_first": "Loss at the start",
    "loss_before": "Highest loss in its best steps",
    "loss_since": "Lowest loss lately",
    "noise_share": "Spread of the loss in its best steps",
    "high_values": "High losses in a row",
    "high_s": "Time since it rose",
    "trend_ratio": "Latest losses, against those before",
    "rise_share": "Length of the rise, against the training before it",
    "growth_gb": "Memory gained",
    "growth_s": "Time over which it grew",
    "growth_time_share": "Share of training in which it grew",
    "growth_mb_per_step": "Memory gained in a step",
    "limit_gb": "Memory limit",
    "limit_step": "Step at which it runs out",
    "left_s": "Time until it runs out",
    "delay_s": "Mean delay of a step that was held up",
    "delay_share": "Delay, as a share of the steps' time",
    "delay_cost_s": "Delay in the window",
    "held_steps": "Steps that were held up",
    "held_share": "Share of steps that were held up",
    "same_rank_share": "Share of the delay from one rank",
    "steady_share": "Its usual extra work, as a share of a step",
    "scattered_share": "Share of the delay in other phases",
    "work_correlation": "Correlation of forward and backward times",
    "work_share": "Share of time lost to unequal batches",
    "work_cost_s": "Time lost in the window",
    "stage_ratio": "Its work, against the median stage's",
    "stage_share": "Share of time lost to that stage",
    "stage_cost_s": "Time lost in the window",
    "link_ratio": "Its transfers, against like groups'",
    "link_share": "Share of time lost to those transfers",
    "link_cost_s": "Time lost in the window",
    "stall_s": "Length of the pause",
    "checkpoint_s": "Time blocked in the window",
    "checkpoint_share": "Share of time blocked on checkpoints",
    "checkpoint_ratio": "Its save, against the median rank's",
    "checkpoint_skew_s": "Time that the slow ranks added",
    "checkpoint_skew_share": "Share of time that they added",
    "data_share": "Median rank's wait for input, as a share of a step",
    "data_cost_s": "Time lost to input in the window",
    "data_ratio": "Its wait for input, against the median rank's",
    "slowest_data_s": "Its mean wait for input",
    "imbalance_cost_s": "Time lost in the window",
    "gap_s": "Time in no span, in a step",
    "gap_share": "Share of a step in no span",
    "gap_cost_s": "Time in no span in the window",
    "gap_samples": "Stack samples",
    "gap_place_share": "Share of samples in one function",
    "gap_wait_share": "Share of samples waiting on a queue or lock",
    "small_calls": "Reads and writes under 1 MiB",
    "small_bytes": "Their mean size",
    "small_share": "Their share of the I/O time",
    "small_cost_s": "Wait that they account for",
    "read_call_bytes": "Mean size of a read",
    "wait_per_call_s": "Wait for each read",
    "read_cost_s": "Wait that reads account for",
    "metadata_calls": "Calls that move no data",
    "metadata_share": "Their share of the I/O time",
    "metadata_cost_s": "Wait that they account for",
    "baseline_s": "Mean step at its best",
    "slowdown_ratio": "Mean step, against its best",
    "slowdown_cost_s": "Time lost in the window",
    "slowdown_data_share": "Share of the growth that is input",
    "slowdown_noise_ratio": "Growth, against the change from step to step",
    "compute_share": "Share of a step inside batches",
    "throttled_share": "Share of time that its GPU was throttled",
    "nvidia_temperature": "GPU temperature",
    "amd_temperature": "GPU temperature",
    "link_errors": "Errors on its links",
}
_IF_SO = {
    "mismatched": "Ranks entered different collectives",
    "doubtful": "Another rank may be at fault",
    "stepless": "The record has no step",
    "unsure": "Most of its stage was slow from the start",
    "cut_short": "The job ended there",
    "recurring": "It recurs",
    "gap_on_device": "It may be a wait for the device",
}
# The built-in rules' own workings.
_UNSHOWN = (
    *("by_stage", "chronic", "every_step", "held_ends", "is_input", "jitter", "lasting", "long"),
    *("named", "now_and_then", "on_host", "steady", "urgent"),
    *("calm", "exploded", "leapt", "unlearnt"),
)
_UNITS = {"_gb": " GB", "_mb_per_step": " MB", "_bytes": " bytes", "_temperature": " °C"}


class EvidenceRow(NamedTuple):
    key: str
    label: str
    value: str


def evidence_rows(finding: Finding) -> list[EvidenceRow]:
    """They are of its worst window. A name from a user's rule is its own label."""
    rows = []
    for key, number in finding.evidence.items():
        if key in _IF_SO:
            rows += [EvidenceRow(key, _IF_SO[key], "yes")] * bool(number)
        elif key not in _UNSHOWN:
            label = _LABELS.get(key) or plain(key[:100]).removesuffix("_s").replace("_", " ")
            unit = next((unit for end, unit in _UNITS.items() if key.endswith(end)), "")
            rows.append(
                EvidenceRow(key, label[:1].upper() + label[1:], in_unit(key, number) + unit)
            )
    return rows
