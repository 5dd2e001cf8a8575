"""One rank of the demo: data-parallel training of a two-layer network, in NumPy."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import numpy as np
import numpy.typing as npt

import stepring

Array = npt.NDArray[np.float64]

STEPS = 320
STEPS_IN_EPOCH = 80
SLOW_FROM, SLOW_UNTIL = 80, 140
KILL_AT = 215
BATCH, INPUTS, HIDDEN = 128, 32, 128
# Stands for a device's work. Beside it, a host whose speed wanders does not slow the steps much.
DEVICE_S = 0.01


def make_batch(*seed: int) -> tuple[Array, Array]:
    inputs = np.random.default_rng(seed).normal(size=(BATCH, INPUTS))
    return inputs, np.sin(inputs[:, :4].sum(axis=1, keepdims=True))


def forward(weights: list[Array], inputs: Array, targets: Array) -> tuple[Array, Array]:
    hidden = np.tanh(inputs @ weights[0])
    return hidden, hidden @ weights[1] - targets


def backward(weights: list[Array], inputs: Array, hidden: Array, error: Array) -> list[Array]:
    inner = (error @ weights[1].T) * (1 - hidden**2)
    return [inputs.T @ inner / BATCH, hidden.T @ error / BATCH]


def average_with_peer(peer: Connection, rank: int, own: list[Array]) -> list[Array]:
    if rank == 0:
        peer.send(own)
    theirs = peer.recv()
    if rank == 1:
        peer.send(own)
    return [(a + b) / 2 for a, b in zip(own, theirs, strict=True)]


def train(recorder: stepring.Recorder, rank: int, peer: Connection, checkpoint: str) -> None:
    generator = np.random.default_rng(0)
    weights = [generator.normal(0, 0.05, shape) for shape in ((INPUTS, HIDDEN), (HIDDEN, 1))]
    resumed = os.path.exists(checkpoint)
    if resumed:
        with np.load(checkpoint) as saved:
            weights, recorder.step = [saved["arr_0"], saved["arr_1"]], int(saved["step"])

    def loader(first: int) -> Iterator[tuple[Array, Array]]:
        for step in range(first, first + STEPS_IN_EPOCH):
            if rank == 1 and SLOW_FROM <= step < SLOW_UNTIL:
                time.sleep(0.02)
            yield make_batch(rank, step)

    while recorder.step < STEPS:
        with recorder.span("EPOCH", epoch=recorder.step // STEPS_IN_EPOCH):
            for inputs, targets in recorder.iterate(loader(recorder.step)):
                with recorder.span("BATCH"):
                    with recorder.span("FORWARD"):
                        hidden, error = forward(weights, inputs, targets)
                        time.sleep(DEVICE_S)
                        if rank == 1 and recorder.step == KILL_AT + 1 and not resumed:
                            os.kill(os.getpid(), signal.SIGKILL)
                    with recorder.span("BACKWARD"):
                        gradients = backward(weights, inputs, hidden, error)
                        gradients = average_with_peer(peer, rank, gradients)
                    with recorder.span("OPTIMIZER"):
                        for weight, gradient in zip(weights, gradients, strict=True):
                            weight -= 0.1 * gradient
            with recorder.span("VALIDATION"):
                losses = [np.mean(forward(weights, *make_batch(2, i))[1] ** 2) for i in range(8)]
                recorder.emit("VALIDATED", loss=np.mean(losses))
            if rank == 0:
                with recorder.checkpoint():
                    np.savez(checkpoint + ".new.npz", *weights, step=recorder.step)
                    os.replace(checkpoint + ".new.npz", checkpoint)
                recorder.emit("CHECKPOINT_SAVED")


def main(rank: str, descriptor: str, checkpoint: str) -> None:
    try:
        with stepring.start() as recorder, recorder.span("TRAINING"):
            train(recorder, int(rank), Connection(int(descriptor)), checkpoint)
    except (EOFError, ConnectionError):  # the other rank is gone
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
