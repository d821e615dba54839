"""Prints what building and running `onceward[all]` needs, for an image to cache as a layer."""

import tomllib
from pathlib import Path

pyproject = tomllib.loads(Path("pyproject.toml").read_text())
project = pyproject["project"]
print(*pyproject["build-system"]["requires"], *project["dependencies"], sep="\n")
for extra, requirements in project["optional-dependencies"].items():
    if extra not in ("all", "dev"):
        print(*requirements, sep="\n")
