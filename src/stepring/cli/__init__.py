"""The stepring command. Private."""


def main() -> None:
    from stepring.cli import _main  # not before, since the demo's trainers load this package too

    _main.main()
