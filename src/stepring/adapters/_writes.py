"""Who writes a framework's checkpoints: which ranks, and which futures in the background."""

from concurrent.futures import Future
from typing import Any

from stepring.recording import Around


class Writes:
    """Futures for a framework that keeps none."""

    def __init__(self) -> None:
        self.expected: dict[Future[Any], object] = {}  # and not yet begun, each with its key

    def expect(self, key: object) -> Future[Any]:
        future: Future[Any] = Future()
        self.expected[future] = key
        return future

    def follow(self, key: object) -> Around:
        """Around a write: it completes the oldest future that is expected for `key`."""
        future = next((each for each, its in self.expected.copy().items() if its == key), None)
        if future is not None:
            self.expected.pop(future, None)
            result, error = yield None
            future.set_result(result) if error is None else future.set_exception(error)


def leaves_saving_to_others(accelerator: Any) -> bool:
    """Whether this rank writes next to nothing of a checkpoint, as under DDP."""
    if accelerator.distributed_type.value in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        return False
    each_node = accelerator.project_configuration.save_on_each_node
    return not (accelerator.is_local_main_process if each_node else accelerator.is_main_process)
