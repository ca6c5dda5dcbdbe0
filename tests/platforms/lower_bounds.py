"""Print a pin for each lower bound of what users install, for `make test-oldest`."""

import re
from pathlib import Path

import tomllib

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
requirements = set(project["dependencies"])
requirements.update(*(extras[name] for name in extras.keys() - {"bench", "dev", "docs", "test"}))
for requirement in sorted(requirements):
    if not (bound := re.match(r"([\w-]+)>=([\d.]+)", requirement)):
        raise SystemExit(f"{requirement} has no lower bound.")
    print(f"{bound[1]}=={bound[2]}", end=" ")
