"""The real jobs. The arguments are the name of one, and a size from 1 to 2."""

import os
import signal
import sys
import time

import stepring

STEP_S, STEPS = 0.02, 600
kept = []


def grow(megabytes: float) -> None:
    kept.append(b"x" * int(megabytes * 1e6))


def sawtooth(step: int, size: float) -> None:
    grow(size / 2)
    if step % 170 == 0:
        kept.clear()


def fill(step: int, size: float) -> None:
    with open(f"small/{step}", "wb") as file:
        file.write(bytes(int(30_000 * size)))


def save(step: int, size: float) -> None:
    import torch

    if step % 20 == 0:
        torch.save(torch.zeros(int(200_000 * size)), f"{step}.pt")


JOBS = {
    "leak": lambda _, size: grow(size / 4),
    "leak_until_killed": lambda _, size: grow(0.55 + size / 10),
    "allocate_until_killed": lambda step, size: step > 100 * size and grow(1000),
    "warm_up": lambda step, size: step < 150 and grow(size),
    "cache": lambda step, size: grow(size * 0.995**step),
    "jump": lambda step, size: step == 300 and grow(100 * size),
    "sawtooth": sawtooth,
    "kill": lambda step, size: step > 100 * size and os.kill(os.getpid(), signal.SIGKILL),
    "fill": fill,
    "save": save,
}

if __name__ == "__main__":
    job, size = JOBS[sys.argv[1]], float(sys.argv[2])
    if job is save:
        os.chdir("small")
    with stepring.start() as recorder:
        for step in range(STEPS):
            with recorder.span("BATCH"):
                time.sleep(STEP_S)
                job(step, size)
