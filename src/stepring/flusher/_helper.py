"""The helper process: one for all the ranks of a run on a node."""

import contextlib
import os
import resource

from stepring import _core
from stepring.config import FLUSHER_VARIABLE, FlusherConfig
from stepring.flusher._host import serve_until_unneeded

_CLAIM_DESCRIPTOR = 3  # see csrc/ring/helper.h


def main() -> None:
    """Signals stay blocked, as the keeper left them: the job's end is what a helper is for."""
    config = FlusherConfig.from_json(os.environ.pop(FLUSHER_VARIABLE))
    os.chdir("/")
    # The diagnosis loads NumPy, whose BLAS would start a thread for each of the trainer's cores.
    os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_NUM_THREADS="1")
    # Each rank and loader worker takes several files: its ring, its journal and each export's.
    with contextlib.suppress(OSError, ValueError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    flusher = _core.Flusher.serve(config.directory, config.key, _CLAIM_DESCRIPTOR)
    if flusher is not None:
        serve_until_unneeded(flusher, config)
    os._exit(0)  # a request may still be hanging in some thread
