"""Usage: python -m fuzz TARGET [libFuzzer's flags] CORPUS_OR_INPUT"""

import gc
import importlib
import json
import random
import re
import sys
from pathlib import Path
from types import FunctionType

import atheris

SCALAR = re.compile(rb'"[^"\\\n]*"|-?[0-9][0-9.]*|true|false|null')
EDGES = [
    None,
    True,
    "",
    "\u00b2\ud800",
    "x" * 300,
    [],
    [[]],
    {},
    {"": {}},
    0.5,
    1e308,
    float("nan"),
]
EDGES += [-1, *((1 << bits) + near for bits in (0, 17, 31, 40, 62, 64) for near in (-2, -1, 0))]


def mutate(data, most, seed):
    """Changing bytes nearly always breaks the syntax, so half the time this changes a value."""
    choose, scalars = random.Random(seed), list(SCALAR.finditer(data))
    if not scalars or choose.random() < 0.5:
        return atheris.Mutate(data, most)
    start, end = choose.choice(scalars).span()
    value = choose.choice([choose.choice(scalars)[0], json.dumps(choose.choice(EDGES)).encode()])
    return (data[:start] + value + data[end:])[:most]


target = importlib.import_module(f"fuzz.{sys.argv.pop(1)}")
# atheris's hook on imports does not see those of an editable install.
for each in gc.get_objects():
    if isinstance(each, FunctionType) and str(each.__module__).startswith("stepring.files."):
        atheris.instrument_func(each)

if (corpus := Path(sys.argv[-1])).is_dir():
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
atheris.Setup(sys.argv, target.run, custom_mutator=mutate)
atheris.Fuzz()
