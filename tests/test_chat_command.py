"""`keepquant chat`, from a pipe and on a terminal."""

import os
import re
import select
import signal
import subprocess
from pathlib import Path

import pytest
from support.program import HYBRID
from support.scripted import scripted_model
from support.server import CHAT, ENDLESS_CONTEXT, Server, asking, wait_until

SAMPLED = ("--device", "cpu", "-t", 1, "--temp", 1.5, "--seed", 3, "-n", 12)


@pytest.fixture(scope="module")
def model(program):
    return program.synth(HYBRID)


@pytest.fixture(scope="module")
def scripted(program):
    """Flags for a model that thinks and answers, or that never ends."""
    path = scripted_model(program)
    return lambda script: ("-m", path, "--temp", 0, "-t", 1, "--chat-template-kwargs", f'{{"script": "{script}"}}')


def test_a_conversation_is_the_servers(build, program, model):
    messages, answers = [{"role": "system", "content": "be brief"}], []
    with Server(build, model, "-c", 256) as server:
        for question in ("one\ntwo", "three"):
            messages.append({"role": "user", "content": question})
            answer = server.answer(CHAT, {"messages": messages, "temperature": 1.5, "seed": 3, "max_tokens": 12})
            messages.append(answer["choices"][0]["message"])
            answers.append(messages[-1]["content"] + "\n")
    chat = ("chat", "-m", model, "-sys", "be brief", *SAMPLED)
    lines = b"one\\\ntwo\r\n\nthree\n/clear\none\\\ntwo\n/exit\nfour\n"
    assert program.output(*chat, stdin=lines) == "".join([*answers, answers[0]])
    assert program.output(*chat, "-p", "one\ntwo") == answers[0]


def test_the_files_sampling_defaults_apply_everywhere(build, program, model):
    suggested = {"general.sampling.temp": 9.0, "general.sampling.top_k": 3, "general.sampling.min_p": 0.0}
    suggesting = program.edited(model, lambda keys, _: keys.update(suggested), tokenizer=True)

    def output(command, path, *flags):
        return program.output(command, "-m", path, "-p", "a", "--seed", 3, "-n", 24, *flags)

    for command in ("run", "chat"):
        expected = output(command, model, "--temp", 9, "--top-k", 3, "--min-p", 0)
        assert output(command, suggesting) == expected != output(command, model)
        assert output(command, suggesting, "--temp", 0) == output(command, model, "--temp", 0)
    with Server(build, suggesting, "-c", 256) as server:
        answer = server.answer(CHAT, asking("a", seed=3, max_tokens=24))
    assert answer["choices"][0]["message"]["content"] + "\n" == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_messages_as_windows_saves_them(program, model, encoding):
    chat = ("chat", "-m", model, "-c", 256, *SAMPLED)
    assert program.output(*chat, stdin="é\r\nb\r\n".encode(encoding)) == program.output(*chat, stdin="é\nb".encode())


def test_reasoning_and_speed_go_to_standard_error(program, scripted):
    result = program.run("chat", *scripted("think"), "-p", "?")
    assert result.stdout == b"It is noon.\x1b[2J\n"
    assert re.fullmatch(
        r"Let me see é.\n\n\[\d+ prompt tokens, 0 cached, .*; 6 generated at .*\]\n", result.stderr.decode()
    )


def test_commands_are_not_sent_to_the_model(program, model):
    result = program.run("chat", "-m", model, "-c", 64, stdin=b"/help\n/quit\nunread\n")
    assert (result.returncode, result.stdout) == (0, b"") and b"/clear starts again" in result.stderr


def test_a_template_file_as_an_editor_saves_it(program, model):
    path = program.new_path()
    path.write_bytes("{{ messages[0].content }}é\r\n\r\n".encode("utf-16"))
    expected = program.output("run", "-m", model, *SAMPLED, "-p", "aé\n")
    assert program.output("chat", "-m", model, *SAMPLED, "-p", "a", "--chat-template-file", path) == expected
    path.write_text('{"chat_template": "{{ messages }}"}')
    assert "is JSON, not a template" in program.failure("chat", "-m", model, "--chat-template-file", path)
    path.write_text("\n{% extends 'a' %}")
    assert "line 2: the tag 'extends'" in program.failure("chat", "-m", model, "--chat-template-file", path)


def test_a_message_that_does_not_fit_is_an_error(program, model):
    assert "context" in program.failure("chat", "-m", model, "-c", 16, "-p", "a b c " * 9)


class Terminal:
    def __init__(self, build, *flags):
        self.keys, screen = os.openpty()
        command = [build / "keepquant", "chat", "--device", "cpu", *map(str, flags)]
        environment = {**os.environ, "TERM": "xterm", "LC_ALL": "C", "EDITRC": os.devnull}
        # libedit passes a signal on to its whole process group.
        self.process = subprocess.Popen(
            command, stdin=screen, stdout=screen, stderr=screen, env=environment, start_new_session=True
        )
        os.close(screen)
        self.unread = b""

    def until(self, pattern):
        while not (found := re.search(pattern, self.unread, re.S)):
            assert select.select([self.keys], [], [], 60)[0], self.unread
            self.unread += os.read(self.keys, 1 << 16)
        self.unread = self.unread[found.end() :]
        return found

    def is_reading(self):
        return Path(f"/proc/{self.process.pid}/stat").read_text().split()[2] == "S"

    def type(self, keys):
        self.until(rb"(^|\n)> ")
        wait_until(self.is_reading)
        os.write(self.keys, keys.encode())

    def prompt_tokens(self):
        return int(self.until(rb"\[(\d+) prompt tokens[^\n]*\n")[1])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.keys)


def test_editing_history_and_pasting(build, scripted):
    with Terminal(build, *scripted("think"), "-c", 256) as terminal:

        def tokens_of(keys):
            terminal.type(keys)
            assert terminal.until(rb"\x1b\[2mLet me.*It is noon\.([^\r]*)")[1] == b"[2J"
            count = terminal.prompt_tokens()
            terminal.type("/clear\r")
            return count

        base = tokens_of("1\r")
        assert tokens_of("1熊x\x7f\r") == base + 3
        assert tokens_of("\x1b[A\x1b[A2\r") == base + 4
        assert tokens_of("1\r2\r3\r") == base + 4
        terminal.type("9" * 300 + "\r")
        terminal.until(rb"/clear starts again, and -c")
        assert tokens_of("1\r") == base
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0


def test_an_interrupt_stops_the_answer_and_keeps_the_conversation(build, scripted):
    with Terminal(build, *scripted("endless"), "-c", ENDLESS_CONTEXT) as terminal:
        counts = []
        for _ in range(2):
            terminal.type("1\r")
            terminal.until(rb"la, la, la")
            terminal.process.send_signal(signal.SIGINT)
            counts.append(int(terminal.until(rb"\[(\d+) prompt tokens[^\n]*interrupted")[1]))
        assert counts[1] > counts[0] + 3
        terminal.type("dropped")
        terminal.until(rb"dropped")
        wait_until(terminal.is_reading)
        terminal.process.send_signal(signal.SIGINT)
        terminal.type("/exit\r")
        assert terminal.process.wait(60) == 0
