"""The helper process: one for all the ranks of a run on a node."""

import contextlib
import json
import os
import resource

from stepring import _core
from stepring.flusher._host import serve_until_unneeded
from stepring.recording._helper_command import ASSIGNMENT_VARIABLE, CLAIM_DESCRIPTOR, Assignment


def main() -> None:
    """Signals stay blocked, as the keeper left them: the job's end is what a helper is for."""
    assignment: Assignment = json.loads(os.environ.pop(ASSIGNMENT_VARIABLE))
    os.chdir("/")
    # The diagnosis loads NumPy, whose BLAS would start a thread for each of the trainer's cores.
    os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_NUM_THREADS="1")
    # Each rank and loader worker takes several files: its ring, its journal and each export's.
    with contextlib.suppress(OSError, ValueError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    flusher = _core.Flusher.serve(assignment["directory"], assignment["key"], CLAIM_DESCRIPTOR)
    if flusher is not None:
        serve_until_unneeded(flusher, assignment)
    os._exit(0)  # a request may still be hanging in some thread
