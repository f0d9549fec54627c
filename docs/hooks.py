"""For MkDocs: adds the README, the examples and the notebooks to the site.

Links are written to work in the repository. Here they are pointed at the pages that those files become.
"""

import json
import pathlib
import posixpath
import re

from mkdocs.structure.files import File

ROOT = pathlib.Path(__file__).parents[1]
_LINK = re.compile(r"(?<=\]\()(?!\w+:)[\w./-]+(?=(#[\w-]+)?\))")
_sources = {}  # by page


def on_files(files, config):
    examples = [path for path in sorted((ROOT / "examples").rglob("*")) if _is_example(path)]
    for path in [ROOT / "README.md", *examples, *sorted((ROOT / "notebooks").glob("*.ipynb"))]:
        source = path.relative_to(ROOT).as_posix()
        _sources[_page(source)] = source + "/" * path.is_dir()
        files.append(File.generated(config, _page(source), content=_markdown(path)))
    return files


def on_page_markdown(markdown, page, **_):
    here = page.file.src_uri
    folder = posixpath.dirname(_sources.get(here, f"docs/{here}"))

    def relink(match):
        target = posixpath.normpath(posixpath.join(folder, match[0]))
        return posixpath.relpath(_page(target), posixpath.dirname(here) or ".")

    parts = re.split(r"(^```.*?^```)", markdown, flags=re.DOTALL | re.MULTILINE)
    return "".join(part if i % 2 else _LINK.sub(relink, part) for i, part in enumerate(parts))


def _is_example(path):
    return path.suffix in (".py", ".md") or any(path.glob("*.py"))


def _page(source):
    if source.startswith("docs/"):
        return source.removeprefix("docs/")
    return "index.md" if source == "README.md" else source.removesuffix(".md") + ".md"


def _markdown(path):
    title = f"# {path.relative_to(ROOT).as_posix()}\n\n"
    if path.is_dir():
        return title + "".join(f"- [{x.name}]({x.name})\n" for x in sorted(path.iterdir()) if _is_example(x))
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        return "\n\n".join(block for cell in json.loads(text)["cells"] for block in _blocks(cell))
    return title + _fenced(text, "python") if path.suffix == ".py" else text


def _blocks(cell):
    source = "".join(cell["source"])
    yield _fenced(source, "python") if cell["cell_type"] == "code" else source
    for output in cell.get("outputs", ()):
        data = {kind: "".join(lines) for kind, lines in output.get("data", {}).items()}
        if "image/png" in data:
            yield f'<img alt="A plot" src="data:image/png;base64,{data["image/png"].strip()}">'
        elif markup := data.get("text/html") or data.get("image/svg+xml"):
            yield f"<div>{markup}</div>"
        else:
            yield _fenced(data.get("text/plain") or "".join(output["text"]), "text")


def _fenced(text, language):
    return f"```{language}\n{text.rstrip()}\n```"
