"""Writes src/format/codebooks from the tables of the `gguf` package, laid out as src/format/codebooks.h says."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gguf import quants

FOLDER = Path(__file__).parent.parent / "src/format/codebooks"
CREDIT = "/* Written by tools/codebooks.py from the gguf package. Copyright the ggml authors, MIT licence. */\n"


def grid(kind: Any) -> list[list[int]]:
    kind.init_grid()
    return [[int(value) for value in entry] for entry in kind.grid.reshape(kind.grid_shape)]


def rank_entries(kind: Any) -> list[int]:
    ranks = {level: rank for rank, level in enumerate(kind.grid_map)}
    return [sum(ranks[value] << (j % 4 * 8 + j // 4 * 4) for j, value in enumerate(entry)) for entry in grid(kind)]


def word(codes: Sequence[int]) -> int:
    return int.from_bytes(bytes(codes), "little")


def code_entries(kind: Any, offset: int, divisor: int) -> list[int]:
    return [word([offset + value // divisor for value in entry]) for entry in grid(kind)]


def levels_macro(name: str, levels: Sequence[int], offset: int) -> str:
    words = ", ".join(f"0x{word([level + offset for level in levels[i : i + 4]]):08x}" for i in range(0, 16, 4))
    return f"/* {' '.join(map(str, levels))}, plus {offset} */\n#define {name} {{{{{words}}}}}\n"


def main() -> None:
    tables = {
        "iq2_xxs": rank_entries(quants.IQ2_XXS),
        "iq2_xs": rank_entries(quants.IQ2_XS),
        "iq2_s": rank_entries(quants.IQ2_S),
        "iq3_xxs": code_entries(quants.IQ3_XXS, offset=32, divisor=2),
        "iq3_s": code_entries(quants.IQ3_S, offset=16, divisor=1),
        "iq1_s": rank_entries(quants.IQ1_S),
    }
    for name, entries in tables.items():
        lines = (" ".join(f"0x{entry:08x}," for entry in entries[i : i + 8]) for i in range(0, len(entries), 8))
        (FOLDER / f"{name}.inc").write_text(CREDIT + "\n".join(lines) + "\n")
    macros = levels_macro("KQ_IQ4_LEVELS", quants.IQ4_NL.kvalues, 128)
    macros += levels_macro("KQ_FP4_LEVELS", quants.MXFP4.kvalues, 12)
    (FOLDER / "levels.h").write_text(f"{CREDIT}#pragma once\n\n/* clang-format off */\n{macros}/* clang-format on */\n")


if __name__ == "__main__":
    main()
