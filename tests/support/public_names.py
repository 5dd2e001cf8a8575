"""Prints each public name, parameter, option and flag, one a line. `python -m` runs it."""

import inspect
import sys
import typing
from importlib import import_module

import typer.main

import stepring
import support.ray_import  # noqa: F401
from stepring.cli._main import app

ADAPTERS = ("keras", "lightning", "ray", "transformers")
MADE_BY_STEPRING = ("Checkpoint", "Recorder", "Run")  # their constructors were never offered


def parameters(path, function):
    try:
        signature = inspect.signature(function)
    except ValueError:  # compiled
        return
    for position, each in enumerate(signature.parameters.values()):
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{path} argument {position}"
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            place = "" if each.kind is each.KEYWORD_ONLY else f" at {position}"
            yield f"{path} keyword {each.name}{place}"
        if each.default is not each.empty:
            yield f"{path} default {each.name}={each.default!r}"
        if typing.get_origin(each.annotation) is typing.Unpack:
            (options,) = typing.get_args(each.annotation)
            yield from (f"{path} option {name}" for name in options.__annotations__)


def names(module):
    for name in getattr(module, "__all__", stepring.hyperpod.__all__):
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        yield path
        if not callable(value) or not hasattr(module, "__all__"):
            continue
        is_class = isinstance(value, type)
        ours = [c for c in value.__mro__ if c.__module__.startswith("stepring")] if is_class else []
        if name not in MADE_BY_STEPRING and (not is_class or "__init__" in vars(value)):
            yield from parameters(path, value.__init__ if is_class else value)
        members = {each for kind in ours for each in vars(kind) if not each.startswith("_")}
        # A callback's other methods are for its framework to call.
        for member in members & {"path"} if name == "StepringCallback" else members:
            yield f"{path}.{member}"
            if inspect.isroutine(method := getattr(value, member)):
                yield from parameters(f"{path}.{member}", method)


def flags(path, command):
    yield path
    for each in command.params:
        yield from (f"{path} {flag}" for flag in (*each.opts, *each.secondary_opts))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from flags(f"{path} {name}", subcommand)


def everything():
    import_module("stepring.hyperpod")
    aliases = [
        module for name, module in sys.modules.items() if name.startswith("stepring.hyperpod")
    ]
    adapters = [import_module(f"stepring.adapters.{name}") for name in ADAPTERS]
    for module in (stepring, *adapters, *aliases):
        if "._" not in module.__name__:
            yield from names(module)
    yield from flags("stepring", typer.main.get_command(app))


if __name__ == "__main__":
    print(*sorted(set(everything())), sep="\n")
