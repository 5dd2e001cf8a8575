"""Runs each loop with stepring and without, in forks of a process that has imported PyTorch."""

import atexit
import gc
import hashlib
import multiprocessing
import os
import pickle
import runpy
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import torch

import stepring
from benchmarks.loops import parts
from benchmarks.loops.clock import Truth, clock
from benchmarks.loops.habits import Plan, program
from benchmarks.loops.scoring import Score, score
from stepring._auto import attach
from stepring.config import LAUNCHED_VARIABLE

# As `stepring run` sets them, but for the flusher: a helper would cost more than its loop.
_VARIABLES = {
    LAUNCHED_VARIABLE: "1",
    "STEPRING_AUTO_INSTRUMENT": "true",
    "STEPRING_RUN": "loop",
    "STEPRING_FLUSHER": "inline",
    "STEPRING_SAMPLE_INTERVAL": "0",
}
_IMPORTED_ONCE = (
    *("torch._dynamo", "torch.distributed.checkpoint", "safetensors.torch"),
    *("stepring.flusher", "stepring.live"),
)
_LIMIT_S = 120


@dataclass
class Result:
    truths: list[Truth]  # one for each thread that trained
    weights: str
    outside_s: float = 0.0  # of the process's life, what the loop's clock did not see


def score_all(plans, jobs):
    """Yield the score of each plan, in order. The calling process must be one of its own."""
    for name in [each for each in os.environ if each.startswith(("STEPRING_", "OTEL_"))]:
        del os.environ[name]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # autograd's threads for a GPU forbid a later fork
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")
    torch.set_num_threads(1)
    for name in _IMPORTED_ONCE:
        import_module(name)
    torch.optim.SGD([torch.ones(1)]).step()  # a first step imports more
    gc.freeze()
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        yield from pool.map(_score_one, plans)


def _score_one(plan: Plan) -> Score:
    folder = tempfile.mkdtemp()  # a fork's exit would remove a TemporaryDirectory
    try:
        os.chdir(folder)
        Path("train.py").write_text(program(plan))
        alone = _train(sleeps=False)  # here, where no hook is ever attached
        result = _recorded()
        if result is None or result.weights != alone.weights:
            return Score(plan, "harmed", ["it failed" if result is None else "its weights differ"])
        path = Path(folder, "stepring-runs", "loop")
        if not path.exists():
            return Score(plan, "wrong", ["nothing was recorded"])
        return score(plan, result.truths, result.outside_s, stepring.open_run(path).report())
    finally:
        shutil.rmtree(folder)


def _recorded():
    began = time.monotonic()
    if not (child := os.fork()):
        try:
            signal.alarm(_LIMIT_S)
            sys.modules["__main__"] = type(sys)("__main__")  # the program does not import stepring
            os.environ.update(_VARIABLES)
            attach()
            Path("result").write_bytes(pickle.dumps(_train(sleeps=True)))
            atexit._run_exitfuncs()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1]:
        return None
    result = pickle.loads(Path("result").read_bytes())
    timed_s = min(each.before.total() + each.seconds.total() for each in result.truths)
    result.outside_s = time.monotonic() - began - timed_s
    return result


def _train(*, sleeps):
    parts.sleeps = sleeps
    torch.manual_seed(0)
    clock.__init__()
    results = sorted(runpy.run_path("train.py", run_name="__main__")["results"])
    weights = [each.numpy().tobytes() for _, _, state in results for each in state.values()]
    digest = hashlib.sha256(b"".join([*weights, torch.get_rng_state().numpy().tobytes()]))
    truths = {id(truth): truth for _, truth, _ in results}
    return Result([*truths.values()], digest.hexdigest())
