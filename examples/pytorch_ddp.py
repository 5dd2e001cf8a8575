"""A hand-written DDP loop that resumes from its last checkpoint.

torchrun --standalone --nproc-per-node 2 --max-restarts 1 examples/pytorch_ddp.py --crash-at 25
stepring report
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import stepring

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--checkpoint", default="checkpoint.pt")
parser.add_argument("--crash-at", type=int, help="kill rank 1 at this step, unless resuming")
args = parser.parse_args()

with stepring.start() as recorder:  # early, so that start-up is in the record
    # torchrun's store outlives a restart, and gloo would find the dead ranks' addresses in it.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    torch.manual_seed(0)
    inputs = torch.randn(640, 16)
    data = TensorDataset(inputs, inputs.sum(dim=1, keepdim=True).sin())
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=32, sampler=sampler)
    network = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    model = torch.nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    resumed = os.path.exists(args.checkpoint)
    if resumed:
        state = torch.load(args.checkpoint)
        model.load_state_dict(state["model"])
        recorder.step = state["step"]  # this is how the report knows which steps were redone

    for epoch in range(recorder.step // len(loader), args.epochs):
        sampler.set_epoch(epoch)
        with recorder.span("EPOCH", epoch=epoch):
            for x, y in recorder.iterate(loader):
                crash = recorder.step == args.crash_at and rank == 1 and not resumed
                with recorder.span("BATCH"):
                    with recorder.span("FORWARD"):
                        loss = torch.nn.functional.mse_loss(model(x), y)
                        if crash:
                            os.kill(os.getpid(), signal.SIGKILL)
                    with recorder.span("BACKWARD"):
                        loss.backward()
                    with recorder.span("OPTIMIZER"):
                        optimizer.step()
                        optimizer.zero_grad()
        if rank == 0:
            with recorder.checkpoint():
                state = {"model": model.state_dict(), "step": recorder.step}
                torch.save(state, args.checkpoint + ".new")
                os.replace(args.checkpoint + ".new", args.checkpoint)
            recorder.emit("CHECKPOINT_SAVED", loss=loss.item())
    dist.destroy_process_group()
