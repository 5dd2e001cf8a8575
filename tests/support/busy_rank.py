"""Takes the stack of a busy thread again and again, and checks every frame against this file.

Usage: busy_rank.py WRITER_MODULE COUNT SEED. It needs nothing else of stepring, so any Python can
run it. Each call below names its callee on its own line, which is how a false pair shows.
"""

import _thread
import importlib.util
import json
import random
import re
import sys
import threading
from collections import Counter
from pathlib import Path

SOURCE = Path(__file__).read_text(encoding="utf-8").splitlines()


def leaf_a():
    return 1


def leaf_β():
    return 2


def left():
    return leaf_a()


def right():
    return leaf_β()


def flicker(count):
    """Two callers and two callees take turns at the same two addresses."""
    for _ in range(count):
        left()
        right()


def down(depth):
    if depth == 0:
        return flicker(50)
    return across(depth - 1)


def across(depth):
    if depth % 3 == 0:
        return next(map(down, [depth]))  # through C
    return down(depth)


def inner_items(count):
    for _ in range(count):
        yield left()


def outer_items(count):
    yield from inner_items(count)
    yield right()


def consume(count):
    for _ in outer_items(count):
        leaf_a()


def thrower():
    raise KeyError(flicker(3))


def catcher(count):
    for _ in range(count):
        try:
            thrower()
        except KeyError:
            right()


def short_lived(number):
    """Its file, name and line all follow from `number`, and its memory is soon another's."""
    names = {"flicker": flicker}
    text = "\n" * number + f"def made{number}(count): return flicker(count)"
    exec(compile(text, f"<made{number}>", "exec"), names)  # <module>
    names.pop(f"made{number}")(number * 5)


def work(choose):
    down(choose.randrange(40))
    consume(choose.randrange(300))
    catcher(choose.randrange(30))
    short_lived(choose.randrange(100))
    flicker(choose.randrange(500))


def train(writer, seed, threads, ready, done):
    threads.append(writer.this_thread())
    choose = random.Random(seed)
    ready.release()
    while done.locked():
        work(choose)


def disturb(done):
    while done.locked():
        thread = threading.Thread(target=down, args=(20,))
        thread.start()
        thread.join()
        done.acquire(timeout=0.02)


def function_at(line):
    heads = (re.match(r"def (\w+)", text) for text in reversed(SOURCE[:line]))
    return next((head[1] for head in heads if head), None)


def is_true(stack):
    frames = [re.fullmatch(r"(.*):(\d+) (\S+)", text).groups() for text in stack.split("\n")]
    if frames[0][2] != "train":
        return False
    for (file, line, name), callee in zip(frames, [*frames[1:], None], strict=True):
        if file.endswith("/random.py"):
            return all(each[0] == file for each in frames[frames.index((file, line, name)) :])
        if made := re.fullmatch(r"<made(\d+)>", file):
            text = "flicker" if name == f"made{made[1]}" else ""
            lines = (0, 1) if name == "<module>" else (0,)
            true = (text or name == "<module>") and int(line) in (*lines, int(made[1]) + 1)
        else:
            text = SOURCE[int(line) - 1]
            true = file == __file__ and (function_at(int(line)) == name or line == "0")
        called = callee and ("made" if callee[2].startswith("made") else callee[2])
        library = callee and callee[0].endswith("/random.py") and re.search("[rR]and", text)
        if not true or not (callee is None or library or called in text):
            return False
    return True


def main(module, count, seed):
    spec = importlib.util.spec_from_file_location("stepring.recording._writer", module)
    writer = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(writer)
    assert writer.stack_trouble() is None, writer.stack_trouble()

    threads, ready, done = [], threading.Lock(), threading.Lock()
    ready.acquire()
    done.acquire()
    _thread.start_new_thread(train, (writer, seed, threads, ready, done))
    threading.Thread(target=disturb, args=(done,), daemon=True).start()
    ready.acquire()
    tally, false, functions = Counter(), [], set()
    for begun in range(0, count, 10_000):
        for stack, times in writer.count_stacks(threads[0], min(10_000, count - begun)).items():
            verdict = "refused" if not stack else "true" if is_true(stack) else "false"
            tally[verdict] += times
            false += [stack] * (verdict == "false")
            functions.update(re.findall(r" ([^\W\d]+)\w*$", stack, re.MULTILINE))
    print(json.dumps({**tally, "false": false[:5], "functions": sorted(functions)}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
