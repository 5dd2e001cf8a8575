"""The names of spans, and how one ended, as the ring and the journal number it."""

OK, FAILED, SKIPPED, ABORTED = range(4)
STATUS_NAMES = ("ok", "failed", "skipped", "aborted")

SECOND = 1_000_000_000  # times are in nanoseconds

# The spans that have a meaning, in the order in which they begin.
STANDARD_SPANS = (
    *("TRAINING", "EPOCH", "DATA", "BATCH", "FORWARD", "BACKWARD", "OPTIMIZER"),
    *("VALIDATION", "CHECKPOINT", "CHECKPOINT_ASYNC"),
)

# Of a plain PyTorch loop: the span of rollouts and generation, and five single events.
INFERENCE = "INFERENCE"
NEW_TRAINING = "NEW_TRAINING"  # csrc/steps/step_timer.cpp has it too
HOST_LOOP = "HOST_LOOP"  # and csrc/spans/timeline.cpp this
UNSURE_VALIDATION = "UNSURE_VALIDATION"
UNUSED_FORWARD = "UNUSED_FORWARD"
UNFOLLOWED_THREAD = "UNFOLLOWED_THREAD"
