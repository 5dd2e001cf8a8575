"""Runs `uv pip install` in this environment, with the indexes and certificates that pip would use.

uv installs the test dependencies several times faster than pip, but reads none of its settings.
"""

import ast
import os
import subprocess
import sys

# Variables and not arguments, since an index's address may hold a password.
VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "constraint": "UV_CONSTRAINT",
    "trusted-host": "UV_INSECURE_HOST",
    "timeout": "UV_HTTP_TIMEOUT",
    "default-timeout": "UV_HTTP_TIMEOUT",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
}


def pip_settings() -> dict[str, str]:
    command = [sys.executable, "-m", "pip", "config", "list"]
    lines = subprocess.check_output(command, text=True).splitlines()
    listed = [line.split("=", 1) for line in lines]
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")  # the last one wins
        for key, value in listed
        if key.startswith(section)
    }


def main() -> None:
    settings = pip_settings()
    for name, variable in VARIABLES.items():
        if words := settings.get(name, "").split():
            os.environ[variable] = ("," if name == "find-links" else " ").join(words)
    options = ["--index-strategy", "unsafe-best-match"]  # as pip: the best version of any index
    if settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        options.append("--no-index")
    if "--python" not in sys.argv:
        options += ["--python", sys.executable]
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet"]
    os.execv(sys.executable, [*uv, *options, *sys.argv[1:]])


if __name__ == "__main__":
    main()
