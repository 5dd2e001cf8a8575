"""Counts batches as Keras's `EpochIterator` hands them out."""

from typing import Any


def batches_before(epoch: int, source: Any, model: Any) -> int | None:
    """The step at which `epoch` begins, or None if nothing tells."""
    try:
        length: int | None = source.data_adapter.num_batches
        if not source.steps_per_epoch:
            if length:
                return epoch * length
            # `iterations` is this, divided by the steps of gradient accumulation.
            return int(model.optimizer._iterations.numpy()) or None
        # An epoch is a whole number of calls, and ends early where the data does.
        per_call: int = source.steps_per_execution
        per_epoch: int = -(-source.steps_per_epoch // per_call) * per_call
        if not length:
            return epoch * per_epoch
        passes, epochs = divmod(epoch, -(-length // per_epoch))
        return passes * length + epochs * per_epoch
    except (AttributeError, TypeError):
        return None


def batches_left(source: Any, per_call: int) -> int:
    """How many batches the call that is beginning will get: fewer at the end of the data."""
    try:
        left: int = source.data_adapter.num_batches - (source._steps_seen - per_call)
    except (AttributeError, TypeError):  # the length is unknown
        return per_call
    return left if 0 < left < per_call else per_call
