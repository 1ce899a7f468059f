"""The program with little memory, a full disk or a closed pipe."""

import os
import resource
import signal
import struct
import subprocess

import pytest
from support.program import IDS

MEMORY_CAP = 1 << 30  # of address space, which the mapped file and the shared libraries count toward
HEADER_LIMIT = 256 << 20


@pytest.fixture(scope="module")
def model(program):
    return program.synth("llama --layers 1")


def limited_failure(program, limit, most, *arguments):
    """Python ignores SIGXFSZ, and so does the child: past RLIMIT_FSIZE a write fails as on a full disk."""
    result = subprocess.run(
        [program.build / "keepquant", *map(str, arguments)],
        preexec_fn=lambda: resource.setrlimit(limit, (most, most)),
        restore_signals=False,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.stderr
    return result.stderr


def head(tensors, values):
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, values)


def string_array(count):
    return head(0, 1) + struct.pack("<Q1sIIQ", 1, b"a", 9, 8, count)


@pytest.mark.parametrize(
    "start, message",
    [
        (head(1 << 40, 0), "limit of 262144 tensors"),
        (head(0, 1 << 24), "limit of 65536 metadata values"),
        (head(0, 1) + struct.pack("<Q", 1 << 24), "limit of 1024 bytes in a name"),
        (string_array(1 << 25), f"limit of {HEADER_LIMIT} bytes of header"),
        (string_array(1) + struct.pack("<Q", 1 << 63), f"limit of {HEADER_LIMIT} bytes of header"),
        (string_array((1 << 25) - 64), "out of host memory"),
    ],
    ids=["tensors", "values", "name", "array", "string", "within the limits"],
)
def test_hostile_counts_in_a_file_that_could_hold_them(program, start, message):
    path = program.new_path()
    path.write_bytes(start)
    os.truncate(path, 2 * HEADER_LIMIT)
    assert message in limited_failure(program, resource.RLIMIT_AS, MEMORY_CAP, "inspect", "-m", path)


def test_an_endless_text(program, model):
    arguments = ("tokenize", "-m", model, "-f", "/dev/zero")
    assert "limit of 256 MiB" in limited_failure(program, resource.RLIMIT_AS, MEMORY_CAP, *arguments)


def test_a_context_past_the_memory_cap(program, model):
    arguments = ("logits", "-m", model, "--device", "cpu", "-t", 1, "--ids", IDS, "-c", 1 << 21)
    assert "memory" in limited_failure(program, resource.RLIMIT_AS, MEMORY_CAP, *arguments)


@pytest.mark.parametrize("command", [("logits", "--ids", IDS, "-o"), ("battery", "--record")], ids=lambda c: c[0])
@pytest.mark.parametrize("before", [{}, {"out": b"older"}], ids=["new", "existing"])
def test_a_full_disk_leaves_the_folder_as_it_was(program, model, tmp_path, command, before):
    for name, contents in before.items():
        (tmp_path / name).write_bytes(contents)
    message = limited_failure(program, resource.RLIMIT_FSIZE, 5000, *command, tmp_path / "out", "-m", model, "-t", 1)
    assert f"cannot write {tmp_path / 'out'}" in message
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_output_keeps_links_and_permissions_and_reaches_pipes(program, model, tmp_path):
    expected, target, link = program.logits(model).tobytes(), tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    program.output("logits", "-m", model, "--ids", IDS, "-o", link)
    assert (link.is_symlink(), target.stat().st_mode & 0o777, target.read_bytes()) == (True, 0o600, expected)
    assert program.run("logits", "-m", model, "--ids", IDS, "-o", "/dev/stdout").stdout.startswith(expected)


@pytest.mark.parametrize("command", ["run -p a --ignore-eos", "chat -p a -n 9", "tokenize -p a", "inspect"])
@pytest.mark.parametrize("default_signals", [True, False], ids=["SIGPIPE", "SIGPIPE ignored"])
def test_a_closed_pipe_ends_the_program(program, model, command, default_signals):
    reading, writing = os.pipe()
    os.close(reading)
    arguments = [program.build / "keepquant", *command.split(), "-m", model]
    result = subprocess.run(
        arguments, stdout=writing, stderr=subprocess.PIPE, restore_signals=default_signals, timeout=120
    )
    os.close(writing)
    assert result.returncode == (-signal.SIGPIPE if default_signals else 1)
    assert default_signals or b"cannot write to standard output" in result.stderr
