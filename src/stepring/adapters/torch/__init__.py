"""Records a plain PyTorch loop. Private: it has no callback, and `_auto` installs its hooks."""

from stepring.adapters.torch._hooks import Hooks as Hooks  # private
