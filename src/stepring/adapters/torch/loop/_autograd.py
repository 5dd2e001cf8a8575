"""Asks autograd which calls build a graph, and which of those a backward pass runs through."""

from collections.abc import Callable
from typing import Any

_MOST_NODES = 50_000


class Autograd:
    """Until it is given PyTorch, it knows nothing."""

    def __init__(self, torch: Any = None) -> None:
        self._torch = torch
        self.is_on: Callable[[], bool] = torch.is_grad_enabled if torch else bool
        # Each thread numbers the nodes of its graphs as it makes them.
        self.next_node: Callable[[], int] = torch._C._autograd._get_sequence_nr if torch else int

    def will_recompute(self) -> bool:
        """Inside an autograd function, as with activation checkpoints, gradients only seem off."""
        torch = self._torch
        return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())

    def first_node(self, outputs: object, since: int) -> int | None:
        """The least number from `since` on in the graph of `outputs`. None if that is unknown."""
        nodes = [getattr(each, "grad_fn", None) for each in _listed(outputs)]
        seen: set[object] = set()
        first, now = None, self.next_node()
        while nodes and len(seen) < _MOST_NODES:
            node = nodes.pop()
            if node is not None and node not in seen:
                seen.add(node)
                if since <= (number := node._sequence_nr()) < now:
                    first = number if first is None else min(first, number)
                    nodes += [each for each, _ in node.next_functions]
        return None if nodes else first

    def are_weights(self, inputs: object, optimized: bool) -> bool:
        """Whether gradients for `inputs` are to train on, and not for an attack or a penalty."""
        first, torch = next(iter(_listed(inputs)), None), self._torch
        if type(first) is torch.nn.Parameter:
            return True
        return not optimized and type(first) is torch.Tensor and len(_listed(inputs)) > 1


def _listed(tensors: object) -> list[Any] | tuple[Any, ...]:
    """An iterator is not ours to use up."""
    return tensors if isinstance(tensors, list | tuple) else (tensors,)
