"""Targets for atheris, which `make fuzz` runs as `python -m fuzz NAME`.

Each module has `seeds()`, and `run(data)`, which raises if the product is at fault.
"""
