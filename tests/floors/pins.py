"""Prints each lower bound in pyproject.toml as an exact version."""

import tomllib
from pathlib import Path

EXTRAS = "cloud", "hdf5", "ray", "torch"

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
for requirement in project["dependencies"] + [
    each for name in EXTRAS for each in project["optional-dependencies"][name]
]:
    if ">=" not in requirement:
        raise SystemExit(f"pyproject.toml gives {requirement} no lower bound.")
    print(requirement.replace(">=", "=="))
