"""Records a plain PyTorch loop, and collectives. Private: it has no callback."""

from stepring.adapters.torch._collectives import record_collectives as record_collectives
from stepring.adapters.torch._hooks import Hooks as Hooks  # private
