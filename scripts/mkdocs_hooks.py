"""Puts the files outside docs/ that the manual links to on its site.

Pages link to each other by their paths in the repository. The site has one folder for them all, so
the steps into and out of docs/ are taken out of the links.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
OUTSIDE = ["CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md", "examples/*.py"]


def on_files(files, config):
    for pattern in OUTSIDE:
        for path in sorted(ROOT.glob(pattern)):
            name = path.relative_to(ROOT).as_posix()
            files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\((\.\./|docs/)", "](", markdown)
