"""Real torchrun, with its ranks forked from a server that has imported PyTorch once.

Such a rank runs no `atexit` function. Use `processes.torchrun` to test how a rank starts or exits.
"""

import sys

from support import processes

_LAUNCHER = """
import multiprocessing, torch.distributed.run
multiprocessing.set_forkserver_preload(["torch.distributed.run", "torch._dynamo"])
torch.distributed.run.main()
"""


def torchrun(script, *arguments, **options):
    """As `processes.torchrun`."""
    _python, _m, _module, *rest = processes.torchrun(script, *arguments, **options)
    return [sys.executable, "-c", _LAUNCHER, "--run-path", "--start-method=forkserver", *rest]
