"""Prints the newest Python on PATH or in pyenv that can build stepring, if newer than this one."""

import os
import re
import subprocess
import sys
from pathlib import Path

PROBE = """import sys, sysconfig, venv
open(sysconfig.get_path("include") + "/Python.h")
assert not sysconfig.get_config_var("Py_GIL_DISABLED")"""


def main() -> None:
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    folders = [*map(Path, os.get_exec_path()), *pyenv.glob("versions/*/bin")]
    found = [
        (int(match[1]), path)
        for folder in folders
        for path in folder.glob("python3.*")
        if (match := re.fullmatch(r"python3\.(\d+)", path.name))
    ]
    for minor, path in sorted(found, reverse=True):
        newer = minor > sys.version_info.minor
        if newer and subprocess.run([path, "-c", PROBE], capture_output=True).returncode == 0:
            print(path)
            return


if __name__ == "__main__":
    main()
