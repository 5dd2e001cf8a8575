"""Finds the runs under a folder, and reads those that are new or have changed."""

import os
from collections.abc import Iterator
from pathlib import Path

from stepring.config import read_options
from stepring.diagnosis import RuleSet, load_rules
from stepring.fleet._cache import Cache, Files
from stepring.fleet._hosts import rank_hosts
from stepring.fleet._jobs import read_run, unreadable
from stepring.fleet._rows import Fleet, Job
from stepring.run import RunError, is_run, listening, tell


def survey(
    directory: str | os.PathLike[str] | None = None,
    *,
    rules: str | os.PathLike[str] | None = None,
    window: int | str | None = None,
) -> Fleet:
    """By default, of the `dir` option."""
    given = read_options({}, os.environ)[0].dir if directory is None else os.fspath(directory)
    if not os.path.isdir(given):
        problem = "it is a file" if os.path.exists(given) else "there is no such directory"
        raise RunError(f"{given} has no runs: {problem}. Give the folder that holds them.")
    top = os.path.abspath(given)
    loaded, jobs = load_rules(rules, window), list[Job]()
    cache = Cache(top, rules and Path(rules).read_bytes(), window)
    names = ["."] if is_run(top) else _find_runs(top, jobs)
    try:
        known = {name: cache.get(name) for name in names}
        jobs += (job for found in known.values() for job in found or ())
        new = [name for name in names if known[name] is None]
        for done, name in enumerate(new):
            tell("Reading runs", done, len(new))
            with listening(lambda *_: None):
                jobs += _read(os.path.normpath(f"{top}/{name}"), name, loaded, cache)
    finally:  # after Ctrl-C too
        cache.save(names)
    jobs.sort(key=lambda job: (job.row.start_ns or 0, job.row.path, job.row.use))
    return Fleet(top, [job.row for job in jobs], rank_hosts(jobs))


def _read(path: str, name: str, rules: RuleSet, cache: Cache) -> list[Job]:
    before = Files.of(path)
    read = read_run(path, name, rules)
    if read.lasting:
        kept = Files.of(path, process_folders=not read.closed)
        if Files.of(path) == before:
            cache.put(name, kept, read.jobs)
    return read.jobs


def _find_runs(top: str, closed: list[Job]) -> list[str]:
    """Their paths from `top`, each run once. Folders that cannot be listed go into `closed`."""
    names: list[str] = []
    links: list[str] = []
    pending = [""]
    while pending:
        inner = pending.pop()
        try:
            entries = list(_folders_in(os.path.join(top, inner)))
        except OSError as error:
            if not inner:
                raise RunError(f"cannot list {top}: {error.strerror}") from None
            if not isinstance(error, FileNotFoundError):  # removed meanwhile
                closed.append(unreadable(inner[:-1], f"cannot list it: {error.strerror}"))
            continue
        for entry in entries:
            if os.access(f"{entry.path}/journal", os.F_OK):
                (links if entry.is_symlink() else names).append(inner + entry.name)
            elif not entry.is_symlink() and not entry.name.startswith("."):
                pending.append(f"{inner}{entry.name}/")
    real = os.path.realpath(top)
    seen = {f"{real}/{name}" for name in names}
    for name in sorted(links):
        if (target := os.path.realpath(f"{top}/{name}")) not in seen:
            seen.add(target)
            names.append(name)
    return names


def _folders_in(path: str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(path) as entries:
        for entry in entries:
            if not entry.name.startswith(".partial-") and (  # an import that is under way
                entry.is_symlink() or entry.is_dir()
            ):
                yield entry
