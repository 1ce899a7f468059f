"""The program and the server, with one allocation failing, and with all from it on.

A sample of the allocations takes its turn. With KEEPQUANT_EVERY_ALLOCATION set, each one does.
"""

import contextlib
import http.client
import json
import os
import subprocess

import numpy as np
import pytest
from support.install import skip_if_sanitized
from support.program import IDS
from support.scripted import TOOLS, scripted_model
from support.server import CHAT, TEXT, Server, asking, wait_until

MADE, FIRST_FAILING, LAST_FAILING, BLOCKS = range(4)


class Allocator:
    """The other end of preload/failing_allocator.c."""

    def __init__(self, build, path):
        self.counts = np.memmap(path, np.int64, "w+", shape=4)
        self.environment = {"LD_PRELOAD": str(build / "tests/libfailing_allocator.so"), "FAILING_ALLOCATOR": str(path)}

    def fail(self, first=0, last=0):
        self.counts[LAST_FAILING] = 0
        self.counts[MADE], self.counts[FIRST_FAILING], self.counts[LAST_FAILING] = 0, first, last

    def turns(self, sample):
        """The spans that are to fail, among as many allocations as were made since the last `fail`."""
        made = int(self.counts[MADE])
        step = 1 if os.environ.get("KEEPQUANT_EVERY_ALLOCATION") else max(made // sample, 1)
        return [(first, last) for first in range(1, made + 1, step) for last in (first, 1 << 62)]


@pytest.fixture
def allocator(build, program):
    skip_if_sanitized(build, "a sanitizer has its own allocator")
    return Allocator(build, program.new_path())


@pytest.mark.parametrize(
    "command",
    [
        f"logits --ids {IDS} -o out",
        "battery --record out",
        "inspect --json --memory-budget 1G",
        "chat -p hello -n 2 --temp 0",
    ],
)
def test_a_command_gives_its_result_or_says_why_not_and_leaves_no_file(program, allocator, tmp_path, command):
    model = program.synth("llama --layers 1 --width 64 --ffn 64 --mix Q8_0")

    def run():
        arguments = [program.build / "keepquant", *command.split(), "-m", model, "--device", "cpu", "-t", "1"]
        result = subprocess.run(arguments, cwd=tmp_path, env=allocator.environment, capture_output=True, timeout=120)
        files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
        (tmp_path / "out").unlink(missing_ok=True)
        return result, files

    usual, usual_files = run()
    assert usual.returncode == 0, usual.stderr
    failures = 0
    for turn in allocator.turns(sample=8):
        allocator.fail(*turn)
        result, files = run()
        if result.returncode:
            failures += 1
            assert (result.returncode, result.stderr.count(b"keepquant: ")) == (1, 1), (turn, result.stderr)
            assert b"memory" in result.stderr and files in ({}, usual_files), (turn, result.stderr)
        else:
            assert (result.stdout, files) == (usual.stdout, usual_files), turn
    assert failures


def without_names(value):
    """An answer without what differs from one to the next."""
    if isinstance(value, dict):
        return {
            key: without_names(item) for key, item in value.items() if key not in ("id", "created", "cached_tokens")
        }
    return [without_names(item) for item in value] if isinstance(value, list) else value


def outcome(server, path, body):
    """The answer or its events, or None if the server hung up."""
    with (
        contextlib.suppress(ConnectionResetError, BrokenPipeError, http.client.IncompleteRead),
        server.response(path, body) as response,
    ):
        text = response.read().decode()
        events = [event.removeprefix("data: ") for event in text.split("\n\n") if event]
        return [without_names(json.loads(event)) if event != "[DONE]" else event for event in events]
    return None


CALL = asking("Will it rain?", tools=TOOLS, chat_template_kwargs={"script": "call"}, logprobs=True, seed=1)
REQUESTS = {
    "a tool call": (CHAT, {**CALL, "stop": ["never"], "n": 1}),
    "a stream": (CHAT, {**CALL, "stream": True, "stream_options": {"include_usage": True}}),
    "token ids": (TEXT, {"prompt": [1, 2, 3], "logprobs": 2, "max_tokens": 3, "seed": 1}),
    # With their quote or lookahead, these tokens end just where the parser's buffer grows: at 16 and 32 bytes.
    "long tokens": (TEXT, {"seed": 10**14, "prompt": "a" * 30, "max_tokens": 1}),
    "a long message": (CHAT, asking("a" * 62, chat_template_kwargs={"script": "bird"}, seed=1)),
    "a refusal": (TEXT, {"prompt": "a", "echo": True}),
}


@pytest.mark.parametrize("request_name", REQUESTS)
def test_a_request_fails_alone(program, allocator, request_name):
    model = scripted_model(program)
    with Server(program.build, model, "--parallel", 1, "--queue", 0, environment=allocator.environment) as server:

        def ask(*turn):
            allocator.fail(*turn)
            answer = outcome(server, *REQUESTS[request_name])
            wait_until(lambda: len(os.listdir(f"/proc/{server.process.pid}/task")) <= idle_threads)
            assert server.process.poll() is None, turn
            return answer

        idle_threads = len(os.listdir(f"/proc/{server.process.pid}/task"))
        usual = ask()
        blocks, errors = int(allocator.counts[BLOCKS]), 0
        for turn in allocator.turns(sample=100 if request_name == "long tokens" else 15):
            answer = ask(*turn)
            if answer and answer != usual:
                errors += 1
                *sent, last = answer
                assert sent == usual[: len(sent)] and last["error"]["type"] == "server_error", (turn, answer)
                assert "memory" in last["error"]["message"], turn
            assert ask() == usual, turn
        assert errors and allocator.counts[BLOCKS] - blocks < 8  # libc keeps a few for its threads
