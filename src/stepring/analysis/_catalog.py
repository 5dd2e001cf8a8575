"""The metrics that rules can read, by scope. The names are frozen once released."""

SHORTEST_HANG_S = 3.0  # the least `limit_s`

_CHECKPOINT = {
    "checkpoints": "Steps that followed a checkpoint",
    "checkpoint_s": "The time for which they blocked the slowest rank",
    "checkpoint_share": "That, over the time since the last checkpoint of an earlier window",
}

# A rule sees its scope's metrics and, unless that is `hang`, the window's.
SCOPES: dict[str, dict[str, str]] = {
    "window": {
        "steps": "Steps in the window",
        "ranks": "Ranks in the window",
        "window_s": "The window's wall time",
        "step_s": "The median step, from the end of one batch to the end of the next",
        "data_s": "The median rank's wait for input in an ordinary step",
        "forward_s": "The same for `FORWARD`",
        "backward_s": "The same for `BACKWARD`",
        "optimizer_s": "The same for `OPTIMIZER`",
        "between_s": "The same for time outside batches and all other spans",
        "data_share": "`data_s` over the time of an ordinary step",
        "compute_share": "The same for all time inside batches",
        "data_cost_s": "What the window would have saved with no wait for input",
    },
    "rank": {
        "late_s": "By how much the rank trailed the median one in an ordinary step",
    },
    "straggler": {
        "held_steps": "Steps in which some ranks reached the synchronisation well after the rest",
        "held_share": "Those, over the window's ordinary steps",
        "held_ends": "How many of the window's two end steps were held",
        "delay_s": "The mean delay of a held step",
        "delay_share": "All the delay, over the time of the window's ordinary steps",
        "same_rank_share": "The share of held steps in which the most frequent rank was late",
        "delay_cost_s": "All the delay",
    },
    "stall": {
        "stall_s": "By how much one step exceeded those like it",
        "recurring": "1 if at least 4 of the window's steps, and 8%, stalled in that phase",
    },
    "hang": {
        "hang_s": "How long the job has made no progress",
        "limit_s": "The limit learned for the least advanced rank's phase",
        "waiting_ranks": "Ranks that are further on",
    },
    "input": {
        "slowest_data_s": "The longest mean wait for input of any rank",
        "data_ratio": "That, over the median rank's",
        "imbalance_cost_s": "What the window would have saved had that rank waited as others do",
    },
    "checkpoint": _CHECKPOINT,
    "checkpoint_skew": _CHECKPOINT
    | {
        "checkpoint_ratio": "The slowest rank's time over the median of the ranks that saved",
        "checkpoint_skew_s": "What the slow ranks added to `checkpoint_s`",
        "checkpoint_skew_share": "That, over the same time as `checkpoint_share`",
    },
    "slowdown": {
        "baseline_s": "The least mean step of the attempt's earlier windows, or of its first steps",
        "slowdown_ratio": "The mean step, less any straggler's delay, over `baseline_s`",
        "slowdown_cost_s": "The window's time beyond `baseline_s` a step",
        "slowdown_data_share": "How much of the growth is in the wait for input",
    },
}
_NAMES = {name for metrics in SCOPES.values() for name in metrics}


def is_of_steps(name: str) -> bool:
    """If not, it is a device's reading, and one rank's does not stand for another's."""
    return name in _NAMES or name.startswith("span_")
