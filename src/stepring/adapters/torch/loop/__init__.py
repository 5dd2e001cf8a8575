"""Works out the spans of a plain PyTorch loop from the calls that it makes."""

from stepring.adapters.torch.loop._autograd import Autograd
from stepring.adapters.torch.loop._loop import Loop

__all__ = ["Autograd", "Loop"]
