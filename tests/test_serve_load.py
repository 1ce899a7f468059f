"""The server under a crowd for KEEPQUANT_LOAD_SECONDS (default 3), and two replicas behind nginx, if installed."""

import os
import random
import shutil
import socket
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead
from pathlib import Path

import pytest
from support.install import skip_if_sanitized
from support.program import HYBRID
from support.server import CHAT, ENDLESS, ENDLESS_CONTEXT, TEXT, Client, Server, accepts, asking, wait_until

CLIENTS = 64
MALFORMED = [b"{", b"[" * 999, b'{"messages": [{"role": 1}]}', b'{"messages": [], "n": 3}', b"\xff\xfe"]


@pytest.fixture(scope="module")
def model(program):
    return program.synth(HYBRID)


def question(index):
    """Some share their beginnings, so the cache is at work."""
    return asking("what is " * (index % 8 * 6) + str(index), seed=index, temperature=index % 2, max_tokens=8 + index)


def content_of(client, body, **more):
    return client.answer(CHAT, body, **more)["choices"][0]["message"]["content"]


def act(server, right, draw):
    """One request of a random kind, which it returns."""
    index = draw.randrange(len(right))
    kind = draw.choice(["whole", "whole", "stream", "stream", "stop", "cancel", "malformed", "cut"])
    if kind == "whole":
        assert content_of(server, question(index)) == right[index]
    elif kind == "stream":
        deltas = [event["choices"][0]["delta"] for event in server.events(CHAT, question(index))]
        assert "".join(delta.get("content", "") for delta in deltas) == right[index]
    elif kind == "stop":
        stop = right[index][5:7].replace("\0", "") or "none"
        assert content_of(server, {**question(index), "stop": stop}) == right[index].split(stop)[0]
    elif kind == "malformed":
        assert server.call(CHAT, draw.choice(MALFORMED))[0] == 400
    else:
        headers = {"Content-Length": "9999"} if kind == "cut" else None
        connection = server.send(TEXT, {**ENDLESS, "stream": draw.random() < 0.5}, headers)
        time.sleep(draw.random() / 10)
        connection.close()
    return kind


def test_a_crowd_gets_no_wrong_answer_and_memory_stays_level(build, model):
    seconds = float(os.environ.get("KEEPQUANT_LOAD_SECONDS", 3))
    with Server(build, model, "-c", 256, "--parallel", 8, "--queue", 4 * CLIENTS) as server:
        right = [content_of(server, question(index)) for index in range(24)]

        def crowd(part, first_seed):
            deadline = time.monotonic() + seconds * part

            def client(seed):
                draw, kinds = random.Random(seed), Counter()
                while time.monotonic() < deadline:
                    kinds[act(server, right, draw)] += 1
                return kinds

            with ThreadPoolExecutor(CLIENTS) as pool:
                kinds = sum(pool.map(client, range(first_seed, first_seed + CLIENTS)), Counter())
            server.wait_for(running=0)
            return kinds, server.resident_bytes()

        (early, warm), (late, final) = crowd(0.25, 0), crowd(0.75, CLIENTS)
        print(f"{dict(early + late)}; resident {warm / 2**20:.1f} MiB, then {final / 2**20:.1f}")
        assert len(early + late) == 6 and server.metric("requests_failed_total") == 0
    skip_if_sanitized(build, "the answers were right, but a sanitizer holds on to freed memory")
    assert final - warm < 8 << 20


@pytest.fixture
def balanced(build, model, tmp_path):
    """The shipped configuration on free ports: a client of nginx, and the replicas."""
    nginx = shutil.which("nginx") or pytest.skip("nginx is not installed")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        front = probe.getsockname()[1]
    flags = ("-c", ENDLESS_CONTEXT, "--parallel", 1)
    with Server(build, model, *flags) as first, Server(build, model, *flags) as second:
        configuration = (Path(__file__).parent.parent / "deploy/nginx.conf").read_text()
        for shipped, port in [(8080, front), (8081, first.port), (8082, second.port)]:
            assert configuration.count(f"127.0.0.1:{shipped}") == 1
            configuration = configuration.replace(f"127.0.0.1:{shipped}", f"127.0.0.1:{port}")
        (tmp_path / "nginx.conf").write_text(configuration)
        # Its workers must be able to write to tmp_path, whoever runs the tests.
        settings = f"daemon off; user {tmp_path.owner()} {tmp_path.group()};"
        command = [nginx, "-p", tmp_path, "-c", tmp_path / "nginx.conf", "-e", "stderr", "-g", settings]
        with subprocess.Popen(command) as process:
            try:
                wait_until(lambda: process.poll() is not None or accepts(front))
                assert process.poll() is None
                yield Client(front), [first, second]
            finally:
                process.terminate()


def test_conversations_stay_on_a_replica_and_outlive_it(balanced):
    front, replicas = balanced

    def ask(name):
        """The answer, and which living replica gave it."""
        living = [replica for replica in replicas if replica.process.returncode is None]
        before = [replica.metric("prompt_tokens_total") for replica in living]
        content = content_of(front, question(3), headers={"X-Conversation-Id": name})
        return content, next(r for r, old in zip(living, before, strict=True) if r.metric("prompt_tokens_total") > old)

    names = [f"conversation {index}" for index in range(24)]
    outcomes = [ask(name) for name in names]
    assert [ask(name) for name in names] == outcomes
    right, victim = outcomes[0]
    assert set(outcomes) == {(right, replica) for replica in replicas}
    assert front.call(CHAT, asking("a"), {"Origin": "https://page.invalid"})[0] == 403
    assert front.call(CHAT, asking("a"), {"Host": "page.invalid"})[0] == 403

    # One stream has begun on the victim, and one request waits there, when it dies.
    headers = {"X-Conversation-Id": names[0]}
    begun = front.response(TEXT, {**ENDLESS, "stream": True}, headers)
    assert begun.readline().startswith(b"data: ")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(content_of, front, question(3), headers=headers)
        victim.wait_for(running=1, waiting=1)
        victim.process.kill()
        victim.process.wait()
        assert waiting.result() == right
    with pytest.raises(IncompleteRead):
        begun.read()
    assert {ask(name)[0] for name in names} == {right}
