"""What the server refuses, and how it treats clients that leave, stall or crowd."""

import json
import signal
import socket

import pytest
from support.program import HYBRID
from support.scripted import TOOLS
from support.server import CHAT, ENDLESS, ENDLESS_CONTEXT, TEXT, Server, accepts, asking, events_of, wait_until


@pytest.fixture(scope="module")
def model(program):
    return program.synth(HYBRID)


@pytest.fixture(scope="module")
def server(build, model):
    with Server(build, model, "-c", 1024) as running:
        yield running


@pytest.fixture
def one_slot(build, model):
    with Server(build, model, "-c", ENDLESS_CONTEXT, "--parallel", 1, "--queue", 1) as running:
        yield running


# ---- Refusals ----


@pytest.mark.parametrize(
    "path, body, message",
    [
        (CHAT, b"", "empty"),
        (CHAT, b'{"messages": [', "not JSON"),
        (CHAT, b'{"messages": "\xff"}', "not JSON"),
        (CHAT, b'{"messages": "\\ud8', "not JSON"),
        (CHAT, b"[]", "a JSON object"),
        (CHAT, b"[" * 100_000, "nests more than 64"),
        (CHAT, b"[" + b"0," * 200_000, "more than 200000 values"),
        (CHAT, {}, "at least one message"),
        (CHAT, asking([{"type": "image_url"}]), "only text"),
        (CHAT, asking("a", n=2), "n is supported only as"),
        (CHAT, asking("a", mirostat=2), "'mirostat' is not supported"),
        (CHAT, asking("a", logit_bias={"5": 1}), "logit_bias"),
        (CHAT, asking("a", response_format={"type": "json_object"}), "response_format"),
        (CHAT, asking("a", tool_choice="required"), "tool_choice"),
        (CHAT, asking("a", tools=TOOLS), "tools are not supported"),
        (CHAT, asking("a", tools=[{"function": {"name": "f", "strict": True}}]), "strict"),
        (CHAT, asking("a", reasoning_effort="high"), "reasoning_effort"),
        (CHAT, asking("a", chat_template_kwargs=[]), "must be an object"),
        (CHAT, asking("a", temperature=-1), "temperature must be a number from 0"),
        (CHAT, asking("a", max_tokens=0), "max_tokens must be a whole number from 1"),
        (CHAT, asking("a", stream="yes"), "true or false"),
        (CHAT, asking("a", stream_options={"x": 1}), "include_usage"),
        (CHAT, asking("a", top_logprobs=1), "needs logprobs"),
        (CHAT, asking("a", stop=[""]), "1 to 256 bytes"),
        (CHAT, asking("a", stop=["a"] * 17), "at most 16"),
        (CHAT, asking("a", seed=1.5), "seed"),
        (CHAT, {"prompt": "a"}, "only at /v1/completions"),
        (TEXT, asking("a"), "only at /v1/chat/completions"),
        (TEXT, {}, "missing or empty"),
        (TEXT, {"prompt": ["a", "b"]}, "one text"),
        (TEXT, {"prompt": [512]}, "below 512"),
        (TEXT, {"prompt": "a", "echo": True}, "echo"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_that_cannot_be_honoured_is_a_400(server, path, body, message):
    status, refusal = server.call(path, body)
    assert status == 400 and message in refusal["error"]["message"]


def test_routes_and_sizes(server):
    status, refusal = server.call("/chat/completions")
    assert status == 404 and CHAT in refusal["error"]["message"]
    assert server.call(CHAT)[0] == 405
    assert server.call(CHAT, b"", {"Content-Length": str(9 << 20)})[0] == 413
    assert server.call(CHAT, iter([b" " * (1 << 20)] * 9))[0] == 413


def test_a_web_page_cannot_use_it(server):
    assert server.call(CHAT, asking("a"), {"Origin": "https://page.invalid"})[0] == 403
    assert server.call("/v1/models", headers={"Host": "127.0.0.1.page.invalid"})[0] == 403
    for host in ("localhost:1", "[::1]:1"):
        with server.response("/v1/models", headers={"Host": host}) as response:
            assert response.status == 200 and "Access-Control-Allow-Origin" not in response.headers


def test_the_key_guards_all_but_health(build, model):
    with Server(build, model, "-c", 64, environment={"KEEPQUANT_API_KEY": "secret"}) as server:
        for key, status in [("", 401), ("Bearer secre", 401), ("Bearer secreT", 401), ("Bearer secret", 200)]:
            assert server.call(TEXT, {"prompt": "a"}, {"Authorization": key})[0] == status
        assert (server.call("/metrics")[0], server.call("/health")[0]) == (401, 200)


def test_a_server_that_cannot_start_says_why(program, server):
    """The model is missing, so nothing could listen even if a guard failed."""
    start = ("serve", "-m", program.folder / "missing.gguf")
    assert "needs --api-key" in program.failure(*start, "--host", "0.0.0.0", "--port", 0, status=2)
    assert "must not be empty" in program.failure(*start, "--api-key", "", status=2)
    assert "a JSON object" in program.failure(*start, "--chat-template-kwargs", "[]", status=2)
    assert "already in use" in program.failure(*start, "--port", server.port)


# ---- Clients that leave, stall or crowd ----


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_and_a_client_that_leaves_frees_its_place(one_slot, stream):
    running = one_slot.send(TEXT, {**ENDLESS, "stream": stream})
    one_slot.wait_for(running=1)
    waiting = one_slot.send(TEXT, {**ENDLESS, "stream": stream})
    one_slot.wait_for(running=1, waiting=1)
    with one_slot.response(TEXT, ENDLESS) as response:
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
    waiting.close()
    one_slot.wait_for(running=1)
    running.close()
    assert one_slot.answer(TEXT, {"prompt": "a"})
    assert one_slot.metric("requests_cancelled_total") == 2


def test_slow_clients_block_nobody(one_slot):
    sender = one_slot.send(TEXT, b"{", {"Content-Length": "100"})
    # Far more events than the sockets' buffers hold.
    reader = one_slot.send(
        CHAT, asking("a", stream=True, max_tokens=5000, ignore_eos=True, logprobs=True, top_logprobs=20)
    )
    reader.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    wait_until(lambda: one_slot.metric("generated_tokens_total") == 5000)
    assert one_slot.answer(TEXT, {"prompt": "a"})
    assert len(events_of(reader.getresponse())) == 5001
    sender.close()


def test_sigterm_finishes_what_it_took_and_takes_no_more(one_slot):
    running = one_slot.send(TEXT, ENDLESS)
    one_slot.wait_for(running=1)
    waiting = one_slot.send(TEXT, {"prompt": "a", "max_tokens": 24, "ignore_eos": True})
    one_slot.wait_for(running=1, waiting=1)
    one_slot.process.terminate()
    wait_until(lambda: not accepts(one_slot.port))
    running.close()
    assert json.load(waiting.getresponse())["usage"]["completion_tokens"] == 24
    assert one_slot.process.wait(60) == 0


def test_a_second_signal_ends_it_at_once(one_slot):
    running = one_slot.send(TEXT, ENDLESS)
    one_slot.wait_for(running=1)
    one_slot.process.terminate()
    assert "finishing" in one_slot.process.stderr.readline()
    one_slot.process.terminate()
    assert one_slot.process.wait(60) == -signal.SIGTERM
    running.close()
