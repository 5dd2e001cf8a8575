"""Draws a loop's habits, and writes it as a program. The first of each table is the textbook's."""

import random
import textwrap
from dataclasses import dataclass, field, fields
from typing import NamedTuple


class Habit(NamedTuple):
    weight: float
    code: str = ""
    setup: str = ""
    fetches: bool = True  # a source's loop reads a DataLoader itself


_TRAINING = "training = loader(STEPS, FETCH)"
SOURCES = {
    "loader": Habit(6, "clock.fed(training)", _TRAINING),
    "workers": Habit(1, "clock.fed(training)", "training = loader(STEPS, FETCH, num_workers=1)"),
    "look_ahead": Habit(2, "clock.fed(look_ahead(training))", _TRAINING),
    "zipped": Habit(1, "clock.fed(a + b for a, b in zip(training, training))", _TRAINING),
    "by_turns": Habit(
        1,
        "clock.fed(next(tasks[i % 2]) for i in range(STEPS))",
        "tasks = [endless(loader(5, FETCH)), endless(loader(7, FETCH))]",
    ),
    "endless": Habit(
        1, "clock.fed(itertools.islice(stream, STEPS))", "stream = endless(loader(5, FETCH))"
    ),
    "new_iterator": Habit(0.5, "clock.fed(next(iter(training)) for _ in range(STEPS))", _TRAINING),
    "prefetch_thread": Habit(
        2,
        "clock.fed(prefetched(training), 'unhooked input')",
        "training = loader(STEPS, 3 * FETCH)",
        fetches=False,
    ),
    "get_batch": Habit(2, "(get_batch(i, FETCH) for i in range(STEPS))", fetches=False),
    "in_memory": Habit(
        1, "iter(training)", "training = [Items(0, 0)[i] for i in range(STEPS)]", fetches=False
    ),
}

# A step may fetch the next batch where it has AHEAD.
_OPTIMIZER = "optimizer = SGD(model.parameters())\n"
_SECOND = _OPTIMIZER + "second = net()\nsecond_optimizer = SGD(second.parameters())"
_FROZEN = _OPTIMIZER + "frozen = copy.deepcopy(model)"
_UPDATE = "AHEAD\nloss.backward()\noptimizer.step()\noptimizer.zero_grad()"
_PLAIN = "loss = model(x).sum()\n" + _UPDATE
STEPS = {
    "plain": Habit(5, _PLAIN, _OPTIMIZER),
    "accumulation": Habit(
        3,
        "loss = model(x).sum()\nAHEAD\nloss.backward()\n"
        "if step % 3 == 2:\n    optimizer.step()\n    optimizer.zero_grad()",
        _OPTIMIZER,
    ),
    # A batch is what one fetch gives. With no fetch, this is accumulation, and each pass is one.
    "micro_batches": Habit(
        1,
        "model(x[:1]).sum().backward()\nclock.truth.batches += not FETCHES\n"
        "loss = model(x[1:]).sum()\n" + _UPDATE,
        _OPTIMIZER,
    ),
    "gan": Habit(
        2,
        "second.zero_grad()\nsecond(x).sum().backward()\nfake = model(torch.ones(2, 4))\n"
        "second(fake.detach()).sum().backward()\nsecond_optimizer.step()\n"
        "loss = second(fake).sum()\n" + _UPDATE,
        _SECOND,
    ),
    "actor_critic": Habit(
        1,
        "second.zero_grad()\nsecond(x).sum().backward()\nsecond_optimizer.step()\n"
        "loss = second(model(x)).sum()\n" + _UPDATE,
        _SECOND,
    ),
    "two_optimizers": Habit(
        1,
        f"loss = second(model(x)).sum()\n{_UPDATE}\nsecond_optimizer.step()\nsecond.zero_grad()",
        _SECOND,
    ),
    "two_views": Habit(1, "loss = (model(x) * model(-x)).sum()\n" + _UPDATE, _OPTIMIZER),
    "two_losses": Habit(
        1,
        "y = model(x)\ny.mean().backward(retain_graph=True)\nloss = y.sum()\n" + _UPDATE,
        _OPTIMIZER,
    ),
    "gradient_penalty": Habit(
        1,
        "y = model(x.requires_grad_()).sum()\n"
        "loss = y + torch.autograd.grad(y, x, create_graph=True)[0].norm()\n" + _UPDATE,
        _OPTIMIZER,
    ),
    "second_loader": Habit(
        1,
        "loss = model(x).sum()\nloss = loss + model(next(unlabelled)).sum()\n" + _UPDATE,
        _OPTIMIZER + "unlabelled = clock.fed(endless(loader(7, FETCH)))",
    ),
    "teacher": Habit(
        2,
        "with torch.no_grad():\n    wanted = frozen(-x)\nloss = (model(x) - wanted).norm()\n"
        + _UPDATE,
        _FROZEN + ".eval()",
    ),
    "target_network": Habit(
        1,
        "y = model(x)\nwith torch.no_grad():\n    wanted = frozen(-x)\n"
        f"loss = (y - wanted).norm()\n{_UPDATE}\nfrozen.load_state_dict(model.state_dict())",
        _FROZEN,
    ),
    "frozen_encoder": Habit(
        1, "loss = model(frozen(x)).sum()\n" + _UPDATE, _FROZEN + ".requires_grad_(False).eval()"
    ),
    "generation": Habit(
        1,
        "with clock.spent('generation'), torch.no_grad():\n    x = model.generate(x, 3)\n" + _PLAIN,
        _OPTIMIZER,
    ),
    "reentrant": Habit(1, _PLAIN, _OPTIMIZER + "model.reentrant = True"),
    "recomputation": Habit(1, _PLAIN, _OPTIMIZER + "model.reentrant = False"),
    "step_in_backward": Habit(
        1,
        "loss = model(x).sum()\nAHEAD\nloss.backward()",
        "optimizers = {each: SGD([each]) for each in model.parameters()}\n"
        "def update(each):\n    optimizers[each].step()\n    optimizers[each].zero_grad()\n"
        "for each in model.parameters():\n    each.register_post_accumulate_grad_hook(update)",
    ),
    "closure": Habit(
        1,
        "def closure():\n    optimizer.zero_grad()\n    loss = model(x).square().sum()\n"
        "    loss.backward()\n    return loss\noptimizer.step(closure)",
        "optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=2)",
    ),
    "never_in_train_mode": Habit(0.5, "model.eval()\n" + _PLAIN, _OPTIMIZER),
}


def _evaluation(loop, guard="torch.no_grad()", passes=1):
    loop = textwrap.indent(loop, "    ")
    return f"model.eval()\nwith clock.validation({passes}), {guard}:\n{loop}\nmodel.train()"


_HELD_OUT = "for v in held_out:\n    model(v)"
EVALUATIONS = {
    "none": Habit(3),
    "loader": Habit(4, _evaluation(_HELD_OUT)),
    "inference_mode": Habit(1, _evaluation(_HELD_OUT, "torch.inference_mode()")),
    "with_gradients": Habit(1, _evaluation(_HELD_OUT, "torch.enable_grad()")),
    "in_train_mode": Habit(
        1,
        "with clock.validation(kind='validation in train mode'), torch.no_grad():\n"
        "    for v in held_out:\n        model(v)",
    ),
    "two_loaders": Habit(
        1, _evaluation(f"{_HELD_OUT}\nfor v in loader(3, FETCH):\n    model(v)", passes=2)
    ),
    "cut_short": Habit(1, _evaluation("for v in itertools.islice(held_out, 3):\n    model(v)")),
    "look_ahead": Habit(1, _evaluation("for v in look_ahead(held_out):\n    model(v)")),
    "one_call": Habit(1, _evaluation("model(torch.ones(64, 4))")),
    "no_loader": Habit(
        2, _evaluation("for _ in range(HELD_OUT):\n    model(torch.ones(2, 4))\n    work(0.002)")
    ),
    "generation": Habit(1, _evaluation("for v in held_out:\n    model.generate(v, 3)")),
    "average": Habit(
        2,
        "average.load_state_dict(model.state_dict())\n"
        "with clock.validation(), torch.no_grad():\n    for v in held_out:\n        average(v)",
        "average = copy.deepcopy(model).requires_grad_(False).eval()",
    ),
}

SAVES = {
    "none": Habit(4),
    "file": Habit(2, "torch.save([state, Slow(SAVE)], f'{name}.pt')"),
    "open_file": Habit(
        1, "with open(f'{name}.pt', 'wb') as file:\n    torch.save([state, Slow(SAVE)], file)"
    ),
    "stream": Habit(1, "torch.save(state, Upload(SAVE))"),
    "safetensors": Habit(1, "safetensors.torch.save_file(state, f'{name}.safetensors')"),
    "distributed": Habit(
        1, "dcp.save({'model': state, 'more': Slow(SAVE)}, checkpoint_id=name, no_dist=True)"
    ),
}

_ROLLOUT = (
    "with clock.spent('rollout'), torch.no_grad():\n"
    "    for _ in range(8):\n        model(torch.ones(1, 4))\n        work(FETCH)"
)
ROLLOUTS = {
    "none": Habit(22),
    "train_mode": Habit(2, _ROLLOUT),
    "eval_mode": Habit(1, f"model.eval()\n{_ROLLOUT}\nmodel.train()"),
}

TRAININGS = {
    "one": Habit(21, "train(0)"),
    "in_turn": Habit(3, "train(0)\ntrain(1)"),
    "in_a_thread": Habit(1, "in_threads(train, 1)"),
    "in_threads": Habit(1, "in_threads(train, 2)"),
}

_WHEN = {"each_epoch": Habit(3), "mid_epoch": Habit(2), "also_first": Habit(1)}
_FETCHES = {"first": Habit(4), "before_backward": Habit(1)}
_CHORES = {
    "none": Habit(6),
    "logging": Habit(
        1, "if step % 5 == 4:\n    with clock.spent('chore'):\n        work(SAVE / 2)"
    ),
}


def _one_of(table):
    return field(default=next(iter(table)), metadata={"table": table})


@dataclass(frozen=True)
class Plan:
    source: str = _one_of(SOURCES)
    fetch: str = _one_of(_FETCHES)
    step: str = _one_of(STEPS)
    evaluation: str = _one_of(EVALUATIONS)
    save: str = _one_of(SAVES)
    when: str = _one_of(_WHEN)
    rollout: str = _one_of(ROLLOUTS)
    chore: str = _one_of(_CHORES)
    trainings: str = _one_of(TRAININGS)
    epochs: int = 2
    steps: int = 9
    held_out: int = 6
    forward_ms: int = 14
    fetch_ms: int = 12
    save_ms: int = 100

    def habits(self):
        """Those that are not the textbook's."""
        chosen = {name: getattr(self, name) for name in TABLES}
        return {name: each for name, each in chosen.items() if each != getattr(Plan, name)}

    def __str__(self):
        return " ".join(f"{name}={each}" for name, each in self.habits().items()) or "textbook"


TABLES = {each.name: each.metadata["table"] for each in fields(Plan) if each.metadata}


def draw(seed, number):
    chance = random.Random(f"{seed} {number}")
    habits = {
        name: chance.choices(list(table), [each.weight for each in table.values()])[0]
        for name, table in TABLES.items()
    }
    return Plan(
        **habits,
        epochs=chance.randint(2, 3),
        steps=chance.randint(7, 12),
        held_out=chance.randint(4, 8),
        forward_ms=chance.randint(6, 18),
        fetch_ms=chance.choice([1, 5, 12, 30]),
        save_ms=chance.randint(40, 150),
    )


_IMPORTS = """\
import copy, itertools
import safetensors.torch, torch
import torch.distributed.checkpoint as dcp
from benchmarks.loops.parts import *
"""


def program(plan):
    """Its source. It leaves each training's truth and weights in `results`."""
    source, step, evaluation = SOURCES[plan.source], STEPS[plan.step], EVALUATIONS[plan.evaluation]
    ahead = plan.fetch == "before_backward" and "AHEAD" in step.code
    dropout = 0.0 if plan.trainings == "in_threads" else 0.1  # threads draw in any order
    pause = [evaluation.code]
    if save := SAVES[plan.save].code:
        pause += ["name, state = f'saved-{trial}-{step}', model.state_dict()"]
        pause += [_block("with clock.checkpoint()", save)]
    mid_epoch = plan.when == "mid_epoch"
    epoch = [
        ROLLOUTS[plan.rollout].code,
        f"batches = {source.code}",
        "following = next(batches)" if ahead else "",
        _block(
            "while (x := following) is not None" if ahead else "for x in batches",
            _block(
                "with clock.batch()",
                step.code.replace("AHEAD\n", "following = next(batches, None)\n" * ahead),
            ),
            _CHORES[plan.chore].code,
            "step += 1",
            _block("if step % 8 == 0", *pause) if mid_epoch else "",
        ),
        *([] if mid_epoch else pause),
    ]
    return "\n".join(
        [
            _IMPORTS,
            f"STEPS, HELD_OUT, FETCHES = {plan.steps}, {plan.held_out}, {source.fetches}",
            f"FETCH, SAVE = {plan.fetch_ms / 1000}, {plan.save_ms / 1000}",
            "results = []",
            _block(
                "def train(trial)",
                f"net = lambda: Net({plan.forward_ms / 1000} * (1 + trial / 2), {dropout})",
                "model, held_out, step = net(), loader(HELD_OUT, FETCH), 0",
                *(each.setup for each in (source, step, evaluation)),
                _block("if trial == 0", evaluation.code) if plan.when == "also_first" else "",
                _block(f"for epoch in range({plan.epochs})", *epoch),
                "results.append((trial, clock.read(), model.state_dict()))",
            ),
            TRAININGS[plan.trainings].code,
        ]
    )


def _block(head, *parts):
    body = "\n".join(part.strip("\n") for part in parts if part)
    return f"{head}:\n{textwrap.indent(body, '    ')}" if body else ""
