"""A terminal gets progress and wrapped help, and a pipe gets neither."""

import contextlib
import fcntl
import os
import re
import shlex
import struct
import subprocess
import termios

import pytest
from support import checkpoints

TEXT = "one two three four five six seven eight nine ten " * 2
PROGRESS = re.compile(rb"(\r\033\[\?7l[^\r\n]*?\033\[\?7h)+\r\033\[K")


def on_terminal(program, *arguments):
    """All that a terminal of 80 columns is sent."""
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    command = [program.build / "keepquant", *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=terminal, stderr=terminal):
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # the other end has closed
            while piece := os.read(screen, 1 << 16):
                shown += piece
    os.close(screen)
    return shown


@pytest.mark.parametrize(
    "label, arguments",
    [
        ("loading", ["logits", "--ids", "1"]),
        ("computing logits", ["logits", "-p", TEXT]),
        ("reading the prompt", ["run", "-p", TEXT, "-b", 8, "-n", 1, "--temp", 0]),
        ("reading the prompt", ["chat", "-p", TEXT, "-b", 8, "-n", 1, "--temp", 0]),
        ("scoring 2 chunks", ["perplexity", "-f", __file__, "-c", 16, "--chunks", 2]),
        ("continuing the prompts", ["battery", "--against", "cpu"]),
        ("comparing", ["battery", "--against", "cpu"]),
        ("timing tg2", ["bench", "-p", 0, "-n", 2, "-r", 2, "-o", "json"]),
        ("timing speculation", ["bench", "--acceptance", 50, "-n", 2, "-r", 1]),
    ],
)
def test_a_model_at_work(program, label, arguments):
    arguments = [*arguments, "-m", program.synth("llama --layers 1"), "--device", "cpu"]
    shown = on_terminal(program, *arguments)
    assert f"{label} [".encode() in shown
    assert b"\033" not in PROGRESS.sub(b"", shown), "a line was not erased before other output"
    piped = program.run(*arguments)
    assert piped.returncode == 0 and not re.search(rb"[\r\033]", piped.stderr)


def test_the_selftest_counts_its_checks(program):
    arguments = ["selftest", "--device", "cpu", "--filter", "pick"]
    shown = on_terminal(program, *arguments, "-v")
    assert b"checks done: 2" in shown and b"\033" not in PROGRESS.sub(b"", shown)
    assert b"checks done" not in program.run(*arguments).stderr


def test_a_conversion_is_named_in_a_log_too(program, tmp_path):
    for name, data in checkpoints.checkpoint_files(
        checkpoints.config_of("llama"), checkpoints.tensors_of("llama")
    ).items():
        (tmp_path / name).write_bytes(data)
    arguments = ["quantize", tmp_path, tmp_path / "out.gguf"]
    assert PROGRESS.search(on_terminal(program, *arguments))
    assert re.fullmatch(rb"converting to out.gguf \(\S+ MB\)\n", program.run(*arguments).stderr)


def test_help_fits_a_terminal(program):
    for command in re.findall(r"^  (\w+)", program.output("--help"), re.MULTILINE):
        shown, piped = on_terminal(program, command, "--help").decode(), program.output("help", command)
        assert shown.split() == piped.split()
        assert all(len(line) < 80 for line in shown.splitlines() if line.startswith(" "))


def test_each_example_in_the_help_parses(program):
    for command in re.findall(r"^  (\w+)", program.output("--help"), re.MULTILINE):
        help = program.output(command, "--help")
        example = shlex.split(help.split("example: keepquant ")[1])
        assert example[0] == command and program.output(*example, "--help") == help
