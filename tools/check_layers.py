"""Checks the three rules that keep formats, models and back ends from multiplying. Prints each breach.

1. A model includes no back end. Each folder of src/backend is one; its loose files are the interface that they share.
2. A back end includes no model, no GGUF and no other back end.
3. The library and the program name no quantized format outside src/format and a back end's overrides, which are the
   files that open with "/* Overrides". Comments and messages may name them, and so may app/hub, where the same words
   are labels in published file names.
"""

import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

SUFFIXES = {".c", ".h", ".cu", ".cuh", ".inc"}
COMMENT_OR_LITERAL = re.compile(r"""/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.S)


@cache
def code(path: Path) -> str:
    """The file without its comments and messages (strings of several words), and with its line numbers."""

    def keep(match: re.Match[str]) -> str:
        return "\n" * match[0].count("\n") if match[0][0] == "/" or " " in match[0] else match[0]

    return COMMENT_OR_LITERAL.sub(keep, path.read_text())


def included(source: Path, path: Path) -> set[Path]:
    """The files under `source` that `path` includes, directly or not."""
    found: set[Path] = set()
    pending = [path]
    while pending:
        file = pending.pop()
        for name in re.findall(r'#\s*include\s*["<](.+?)[">]', code(file)):
            for candidate in ((file.parent / name).resolve(), source / name):
                if candidate.is_file() and candidate.is_relative_to(source) and candidate not in found:
                    found.add(candidate)
                    pending.append(candidate)
    return found


def may_include(user: tuple[str, ...], header: tuple[str, ...]) -> bool:
    """Both are paths under src."""
    in_back_end = header[0] == "backend" and len(header) > 2
    if user[0] == "model":
        return not in_back_end
    if user[0] == "backend":
        return header[0] not in ("model", "gguf") and not (in_back_end and header[1] != user[1])
    return True


def may_name_formats(name: str, text: str) -> bool:
    is_override = name.startswith("src/backend/") and text.startswith("/* Overrides")
    return is_override or name.startswith(("src/format/", "app/hub/"))


def breaches(root: Path) -> Iterator[str]:
    source = root / "src"
    names = "|".join(path.stem for path in (source / "format/types").glob("*.h"))
    # Q4_K_M and its like are mixes, not formats.
    format_name = re.compile(rf"(?<![a-z0-9])({names})(?![a-z0-9]|_(s|m|l|xl)\b)", re.I)
    files = [path for folder in ("include", "src", "app") for path in (root / folder).rglob("*")]
    for path in sorted(path for path in files if path.suffix in SUFFIXES):
        name = path.relative_to(root)
        if name.parts[0] == "src":
            for header in sorted(included(source, path)):
                if not may_include(name.parts[1:], header.relative_to(source).parts):
                    yield f"{name}: includes {header.relative_to(source)}"
        if may_name_formats(name.as_posix(), path.read_text()):
            continue
        for number, line in enumerate(code(path).splitlines(), 1):
            if match := format_name.search(line):
                yield f"{name}:{number}: names the format {match[1]}"


if __name__ == "__main__":
    found = list(breaches(Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent.parent).resolve()))
    sys.exit("\n".join(found) or 0)
