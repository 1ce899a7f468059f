"""What the comparisons with peers share: running a program, and the chart."""

import subprocess
import sys
from html import escape
from typing import Any


def output_of(*command: Any) -> str:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, errors="replace")
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def chart(ratios: list[tuple[str, float]], peer: str) -> str:
    """An SVG with a bar for each label: our rate over the peer's."""
    left, unit, step = 330, 90, 22
    width, height = left + round(unit * max(ratio for _, ratio in ratios)) + 60, step * (len(ratios) + 2)
    shapes = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for index, (label, ratio) in enumerate(ratios, start=1):
        top, length = step * index + 4, round(unit * ratio)
        shapes += [
            f'<text x="{left - 8}" y="{top + 13}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{left}" y="{top}" width="{length}" height="17" fill="#2f6fb2"/>',
            f'<text x="{left + length + 6}" y="{top + 13}">{ratio:.1f}x</text>',
        ]
    shapes += [
        f'<path d="M{left + unit} {step}V{height - step + 6}" stroke="#d9822b" stroke-width="2"/>',
        f'<text x="{left + unit}" y="{step - 6}" text-anchor="middle">{peer}</text>',
    ]
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif"'
    return "\n".join([f'{opening} font-size="13">', *shapes, "</svg>\n"])
