"""Sphinx's settings. The repository is the source directory, so the pages' links work in both."""

import importlib.metadata
import re
import shutil
from pathlib import Path

project = "rbstorage"
release = importlib.metadata.version(project)
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**"]
exclude_patterns = [".*", "benchmarks", "build"]
html_theme = "furo"
html_show_copyright = False
smartquotes = False
myst_heading_anchors = 3
# The docstrings put code in single backticks, as Markdown does.
default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"


def add_contents(app, name, source):
    """Give each README the pages that its last table links to, as its part of the sidebar."""
    if Path(name).name == "README":
        table = source[0].rpartition("\n|---")[2]
        pages = "\n".join(re.findall(r"\]\(([^)]+\.md)\)", table))
        source[0] += f"\n```{{toctree}}\n:hidden:\n\n{pages}\n```\n"


def add_front_page(app, error):
    if error is None and app.builder.name == "html":
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", add_contents)
    app.connect("build-finished", add_front_page)
