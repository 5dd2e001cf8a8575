"""Kills writers and flushers at random moments: `killer.py SEED ROUNDS`.

It is a process of its own so that writers can be forked from a warm parent with no threads. It
prints how many calls had returned in each writer, whose rank is its place in that list.
"""

import contextlib
import json
import mmap
import os
import random
import signal
import sys
import time

import psutil

import stepring
from support.processes import helpers, wait_until

WRITERS = 4  # in a round, which also kills one flusher
MOST_EVENTS = 30_000


def write(rank, returned):
    recorder = stepring.start(run="job", rank=rank, ring_mb=1, on_full="wait")
    for step in range(MOST_EVENTS):
        recorder.emit("E", step, text="x" * (step % 50))
        returned[rank] = step + 1
        if step % 500 == 0:
            time.sleep(0.001)
    signal.pause()


def fork_writer(rank, returned):
    if (pid := os.fork()) == 0:
        try:
            write(rank, returned)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)
    return pid


def kill_flusher(chance):
    for helper in wait_until(lambda: helpers(os.getcwd())):
        with contextlib.suppress(psutil.NoSuchProcess):
            # A flusher sleeps nearly always. With a backlog, the kill finds it at work.
            helper.suspend()
            time.sleep(chance.uniform(0, 0.02))
            helper.resume()
            time.sleep(chance.uniform(0, 0.002))
            helper.kill()


def play_round(ranks, returned, chance):
    pids = [fork_writer(rank, returned) for rank in ranks]
    try:
        if chance.random() < 0.85:  # the other rounds kill in the midst of start()
            wait_until(lambda: any(returned[rank] for rank in ranks))
        flusher_turn = chance.randrange(WRITERS)
        for turn, pid in enumerate(chance.sample(pids, WRITERS)):
            if turn == flusher_turn:
                kill_flusher(chance)
                if chance.random() < 0.2:
                    time.sleep(chance.uniform(0, 0.5))  # in which the survivors may replace it
            time.sleep(chance.uniform(0, 0.01))
            os.kill(pid, signal.SIGKILL)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        statuses = [os.waitpid(pid, 0)[1] for pid in pids]
    assert statuses == [signal.SIGKILL] * WRITERS


def main(seed, rounds):
    chance = random.Random(seed)
    returned = memoryview(mmap.mmap(-1, 8 * WRITERS * rounds)).cast("q")
    for first in range(0, WRITERS * rounds, WRITERS):
        play_round(range(first, first + WRITERS), returned, chance)
    print(json.dumps(returned.tolist()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
