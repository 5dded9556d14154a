"""Makes a site of pages that are written to be read in the repository. See mkdocs.yml."""

import re
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).parent
# A link from a page to a file or folder outside docs/.
OUTSIDE = re.compile(r"(?<=\]\()\.\./([^)#]+?)/?(?=[)#])")


def on_config(config):
    """Each heading of index.md is a section, and the rows of its table are the pages."""
    config.nav = [{"Home": "index.md"}]
    for section in (DOCS / "index.md").read_text().split("\n## ")[1:]:
        if rows := re.findall(r"^\| \[(.+?)\]\((\S+?\.md)\) \|", section, re.M):
            config.nav.append({section.splitlines()[0]: [{name: page} for name, page in rows]})


def on_files(files, config):
    """Whatever a page links to outside docs/ gets a page that shows it."""
    for name in {name for page in DOCS.glob("*.md") for name in OUTSIDE.findall(page.read_text())}:
        if (path := DOCS.parent / name).exists():
            shown = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
            text = f"# {name}\n" + "".join(
                f'\n````{file.suffix[1:] or "sh"} title="{file.name}"\n{file.read_text()}````\n'
                for file in shown
            )
            files.append(File.generated(config, f"source/{name}.md", content=text))


def on_page_markdown(markdown, page, **_):
    return markdown if "/" in page.url else OUTSIDE.sub(r"source/\1.md", markdown)
