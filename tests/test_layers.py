"""The tree obeys tools/check_layers.py, and that script notices a breach of each rule."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CLEAN = {
    "src/format/types/q4_k.h": "int kq_q4_k;",
    "src/gguf/gguf.h": "",
    "src/model/model.h": "",
    "src/program/bind.h": '#include "backend/ref/ref.h"',
    "src/backend/backend.h": "",
    "src/backend/ref/ref.h": '#include "backend/backend.h"',
    "src/backend/cpu/fast.h": "/* Overrides. */ int kq_q4_k_dot;",
    "app/main.c": '/* Q4_K */ const char *mix = "Q4_K_M", *advice = "try Q4_K";',
}


def check(root):
    return subprocess.run([sys.executable, ROOT / "tools/check_layers.py", root], capture_output=True, text=True)


def test_this_tree():
    result = check(ROOT)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    "path, text, message",
    [
        ("src/model/a.c", '#include "program/bind.h"', ": includes backend/ref/ref.h"),
        ("src/backend/cpu/a.c", '#include "model/model.h"', ": includes model/model.h"),
        ("src/backend/cpu/a.c", '#include "gguf/gguf.h"', ": includes gguf/gguf.h"),
        ("src/backend/cpu/a.c", '#include "../ref/ref.h"', ": includes backend/ref/ref.h"),
        ("src/backend/cpu/a.c", "/*\n*/\nint kq_q4_k_dot;", ":3: names the format q4_k"),
        ("app/a.c", 'const char *url = "x://Q4_K";', ":1: names the format Q4_K"),
    ],
)
def test_a_breach(tmp_path, path, text, message):
    for name, content in {**CLEAN, path: text}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    result = check(tmp_path)
    assert (result.returncode, result.stderr) == (1, f"{path}{message}\n")
