"""Jobs that save, are killed and resume, for `stepring run`. Each is a run with its own name.

Every attempt is a fork of this process, so that the frameworks are imported once.
"""

import atexit
import copy
import io
import os
import pickle
import shutil
import signal
import sys
import time
from pathlib import Path

import accelerate
import lightning.fabric
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

ROWS = torch.arange(48.0).reshape(24, 2) / 48
UPLOAD_S = 0.1
JOBS = {}


def job(*attempts):
    """Each attempt is the argument of one process."""
    return lambda function: JOBS.setdefault(function.__name__, (function, attempts))


def new(seed=0, width=2):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.Linear(width, 2))
    return model, torch.optim.Adam(model.parameters())


def train(model, optimizer, save=None, *, first=0, dies=False, batches=None):
    """Twelve batches, with a save after every fourth. One that dies does so after its eleventh."""
    batches = DataLoader(ROWS[2 * first :], 2) if batches is None else batches
    for done, batch in enumerate(batches, first + 1):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if save and done % 4 == 0:
            save(done)
        if dies and done == 11:
            os.kill(os.getpid(), signal.SIGKILL)


def state(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def restore(model, optimizer, saved):
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])


@job(0, 8)
def renamed(first):
    saved = torch.load("last.pt") if first else None  # before the recorder is open
    model, optimizer = new()
    if first:
        restore(model, optimizer, saved)

    def save(done):
        with open("last.tmp", "wb") as file:
            torch.save(state(model, optimizer), file)
        os.replace("last.tmp", "last.pt")
        if done == 4:
            shutil.copy("last.pt", "best.pt")

    train(model, optimizer, save, first=first, dies=not first)
    model.load_state_dict(torch.load("best.pt")["model"])
    with torch.no_grad():
        model.eval()(ROWS)


@job(0, 8)
def several_files(first):
    model, optimizer = new(width=20_000)
    if first:
        torch.load("teacher.pt")
        model.load_state_dict(safetensors.torch.load_file("model.safetensors"))
        optimizer.load_state_dict(torch.load("optimizer.pt"))

    def save(done):
        safetensors.torch.save_file(model.state_dict(), "model.safetensors")
        torch.save(optimizer.state_dict(), "optimizer.pt")
        if done == 4:
            torch.save(model.state_dict(), "teacher.pt")

    train(model, optimizer, save, first=first, dies=not first)


@job(0, 8)
def only_weights(first):
    model, optimizer = new(width=20_000)
    if first:
        safetensors.torch.load_model(model, "model.safetensors")

    def save(done):
        safetensors.torch.save_model(model, "model.safetensors")

    train(model, optimizer, save, first=first, dies=not first)


@job(0, 8)
def uploaded(first):
    model, optimizer = new()
    if first:
        restore(model, optimizer, torch.load(io.BytesIO(Path("remote").read_bytes())))
    kept = []

    def save(done):
        torch.save(state(model, optimizer), buffer := io.BytesIO())
        time.sleep(UPLOAD_S)
        Path("remote").write_bytes(buffer.getvalue())
        if done > 4:
            kept.append(buffer)

    train(model, optimizer, save, first=first, dies=not first)


@job(0, 8)
def sharded(first):
    model, optimizer = new()
    if first:
        dcp.load(model.state_dict(), storage_reader=dcp.FileSystemReader("8"))

    def save(done):
        if done == 8:
            dcp.async_save(model.state_dict(), checkpoint_id=str(done)).result()
            while len(Path("../stepring-runs/sharded/checkpoints/0").read_text().split("\n")) < 3:
                time.sleep(0.01)  # a future's callbacks run after its waiters wake
        else:
            dcp.save(model.state_dict(), checkpoint_id=str(done))

    train(model, optimizer, save, first=first, dies=not first)


@job(0, 8)
def accelerated(first):
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(*new(), DataLoader(ROWS, 2))
    if first:
        accelerator.load_state("8")
        loader = accelerator.skip_first_batches(loader, first)

    def save(done):
        accelerator.save_state(str(done)) if done < 12 else accelerator.save_model(model, "final")

    train(model, optimizer, save, first=first, dies=not first, batches=loader)


@job(0, 8)
def on_fabric(first):
    fabric = lightning.fabric.Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(*new())
    parts = {"model": model, "optimizer": optimizer}
    if first:
        fabric.load("last.ckpt", parts)
    train(model, optimizer, lambda _: fabric.save("last.ckpt", parts), first=first, dies=not first)


@job(0, 8, "replaced")
def unseen(first):
    """Its last attempt loads a file that something else has written over."""
    model, optimizer = new()
    if first == "replaced":
        torch.save.__wrapped__(state(*new(seed=1)), "last.pt")
    if first:
        restore(model, optimizer, torch.load("last.pt"))

    def save(done):
        torch.save(state(model, optimizer), "last.pt")

    train(model, optimizer, save, first=8 * bool(first), dies=first != "replaced")


@job(False, True)
def pretrained(tuning):
    model, optimizer = new()
    if tuning:
        model.load_state_dict(torch.load("12.pt")["model"])
    train(model, optimizer, lambda done: torch.save(state(model, optimizer), f"{done}.pt"))


class Packed:
    def __init__(self, model):
        self.model = model

    def __getstate__(self):
        torch.save(self.model, buffer := io.BytesIO())
        return {"bytes": buffer.getvalue()}


@job(None)
def copies(_):
    model, optimizer = new()
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )

    def no_save(done):
        pickle.dumps(model)
        copy.deepcopy(Packed(model))
        torch.distributed.all_gather_object([None], model.state_dict())
        torch.save({"predictions": ROWS}, io.BytesIO())
        torch.save(model.state_dict(), buffer := io.BytesIO())
        buffer.seek(0)
        torch.load(buffer)

    train(model, optimizer, no_save)
    torch.distributed.destroy_process_group()


@job(None)
def streamed(_):
    class Stream(io.RawIOBase):
        def write(self, data):
            return len(data)

    model, optimizer = new()

    def save(done):
        torch.save(model.state_dict(), Stream())
        if done == 12:  # after a validation, so it is another checkpoint
            with torch.no_grad():
                model.eval()(ROWS)
            safetensors.torch.save(model.state_dict())

    train(model, optimizer, save)


if __name__ == "__main__":
    import torch._dynamo  # an optimizer would, in each attempt

    torch.set_num_threads(1)
    os.environ["STEPRING_DIR"] = os.path.abspath("stepring-runs")
    for name, (function, attempts) in JOBS.items():
        os.mkdir(name)
        for argument in attempts:
            if (child := os.fork()) == 0:
                os.chdir(name)
                os.environ["STEPRING_RUN"] = name
                function(argument)
                atexit._run_exitfuncs()
                os._exit(0)  # unloading the frameworks takes seconds
            if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) not in (0, -signal.SIGKILL):
                sys.exit(f"{name} failed")
