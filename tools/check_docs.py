"""Checks that the manual's links lead to files and headings that exist, and that the README lists every page."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def prose(page: Path) -> str:
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page: Path) -> list[str]:
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def faults() -> Iterator[str]:
    manual = sorted(ROOT.glob("docs/*.md"))
    for page in [*ROOT.glob("*.md"), *manual]:
        for link in links(page):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield f"{page.relative_to(ROOT)}: {link} leads nowhere"
    listed = links(ROOT / "README.md")
    yield from (f"README.md does not list docs/{page.name}" for page in manual if f"docs/{page.name}" not in listed)


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
