"""Build the site: the pages of docs/, the README as its front, the changelog and the API reference."""

import inspect
import json
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import griffe
from latex2mathml.converter import convert

import pyrocrl as crl

ROOT = Path(__file__).resolve().parents[1]
MODULES = ("signatures", "diagnostics", "metrics", "plots", "datasets", "models", "inference", "geometry")


def gather(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "docs", folder, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    (folder / "api").mkdir()
    readme, changelog = ((ROOT / name).read_text("utf-8") for name in ("README.md", "CHANGELOG.md"))
    estimators = [f"pyrocrl.{name}" for name in crl.__all__ if callable(getattr(crl, name))]
    pages = {
        "index.md": readme.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md"),
        "changelog.md": changelog.replace("](docs/", "]("),
        "mathematics.md": _with_mathml((folder / "mathematics.md").read_text("utf-8")),
        "api/estimators.md": _reference("Estimators", [*estimators, "pyrocrl.io.files.read"]),
    }
    for module in MODULES:
        names = [f"pyrocrl.{module}.{name}" for name in getattr(crl, module).__all__]
        pages[f"api/{module}.md"] = _reference(f"crl.{module}", names)
    for path, content in pages.items():
        (folder / path).write_text(content, "utf-8")


def _with_mathml(markdown: str) -> str:
    """Browsers draw MathML themselves, so the site needs no script from elsewhere."""
    markdown = re.sub(r"\$\$(.+?)\$\$", lambda tex: convert(tex[1], display="block"), markdown, flags=re.DOTALL)
    return re.sub(r"\$(.+?)\$", lambda tex: f"<span>{convert(tex[1])}</span>", markdown)


def _reference(title: str, names: list[str]) -> str:
    return f"# {title}\n\n" + "\n\n".join(f"::: {name}" for name in names)


def embed_search(site: Path) -> None:
    """A page opened from a folder may not start a worker from a file, but may from text that it holds."""
    (worker,) = site.glob("assets/javascripts/workers/search.*.js")
    source = f"URL.createObjectURL(new Blob([{json.dumps(worker.read_text('utf-8'))}]))"
    script = f"window.Worker = class extends Worker {{ constructor() {{ super({source}) }} }}"
    (site / "no-iframe-worker.js").write_text(script, "utf-8")


class Completed(griffe.Extension):
    """Show a class's docstring as `help` does, with the options and attributes that it shares with others."""

    def on_class_instance(self, *, cls: griffe.Class, **_: Any) -> None:
        if cls.docstring is not None and cls.path.startswith("pyrocrl."):
            cls.docstring.value = inspect.getdoc(pkgutil.resolve_name(cls.path)) or ""


if __name__ == "__main__":
    gather(ROOT / "build" / "docs")
    subprocess.run([sys.executable, "-m", "zensical", "build", "--clean", "--strict"], cwd=ROOT, check=True)
    embed_search(ROOT / "site")
