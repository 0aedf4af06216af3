"""The pages of the site that are generated: the README as its front, the changelog, the API reference, and MathML."""

import inspect
import pkgutil
import re
from pathlib import Path
from typing import Any

import griffe
from latex2mathml.converter import convert
from mkdocs.structure.files import File, Files

import pyrocrl as crl

MODULES = ("signatures", "diagnostics", "metrics", "plots", "datasets", "models", "inference", "geometry")


def on_files(files: Files, config: Any) -> Files:
    root = Path(config.config_file_path).parent
    readme, changelog = ((root / name).read_text("utf-8") for name in ("README.md", "CHANGELOG.md"))
    estimators = [f"pyrocrl.{name}" for name in crl.__all__ if callable(getattr(crl, name))]
    pages = {
        "index.md": readme.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md"),
        "changelog.md": changelog.replace("](docs/", "]("),
        "api/estimators.md": _reference("Estimators", [*estimators, "pyrocrl.io.files.read"]),
    }
    for module in MODULES:
        names = [f"pyrocrl.{module}.{name}" for name in getattr(crl, module).__all__]
        pages[f"api/{module}.md"] = _reference(f"crl.{module}", names)
    for path, content in pages.items():
        files.append(File.generated(config, path, content=content))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Browsers draw MathML themselves, so the site needs no script from elsewhere."""
    if page.file.src_uri != "mathematics.md":
        return markdown
    markdown = re.sub(r"\$\$(.+?)\$\$", lambda tex: convert(tex[1], display="block"), markdown, flags=re.DOTALL)
    return re.sub(r"\$(.+?)\$", lambda tex: f"<span>{convert(tex[1])}</span>", markdown)


def _reference(title: str, names: list[str]) -> str:
    return f"# {title}\n\n" + "\n\n".join(f"::: {name}" for name in names)


class Completed(griffe.Extension):
    """Show a class's docstring as `help` does, with the options and attributes that it shares with others."""

    def on_class_instance(self, *, cls: griffe.Class, **_: Any) -> None:
        if cls.docstring is not None and cls.path.startswith("pyrocrl."):
            cls.docstring.value = inspect.getdoc(pkgutil.resolve_name(cls.path)) or ""
