"""Running `keepquant serve` on this machine's loopback."""

import http.client
import json
import os
import re
import socket
import subprocess
import time
from pathlib import Path

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
# An answer that no test waits for, in a context of ENDLESS_CONTEXT.
ENDLESS, ENDLESS_CONTEXT = {"prompt": "go", "max_tokens": 10**6, "ignore_eos": True}, 400_000


def asking(content, **parameters):
    return {"messages": [{"role": "user", "content": content}], **parameters}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def events_of(response):
    """The events of a stream, which must end with [DONE]."""
    *events, last = [line[6:] for line in response.read().decode().split("\n\n") if line.startswith("data: ")]
    assert last == "[DONE]"
    return [json.loads(event) for event in events]


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}/v1"

    def send(self, path, body=None, headers=None):
        """The connection, with the request sent. A dict goes as JSON, and no body makes it a GET."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, {"Connection": "close", **(headers or {})})
        return connection

    def response(self, *request, **more):
        return self.send(*request, **more).getresponse()

    def call(self, *request, **more):
        with self.response(*request, **more) as response:
            return response.status, json.load(response)

    def answer(self, *request, **more):
        status, answer = self.call(*request, **more)
        assert status == 200, answer
        return answer

    def events(self, path, body):
        with self.response(path, {**body, "stream": True}) as response:
            assert (response.status, response.headers["Content-Type"]) == (200, "text/event-stream")
            return events_of(response)

    def metric(self, name):
        with self.response("/metrics") as response:
            return float(re.search(rf"^keepquant_{re.escape(name)} (.+)$", response.read().decode(), re.M)[1])

    def wait_for(self, running, waiting=0):
        wait_until(lambda: (self.metric("requests_running"), self.metric("requests_waiting")) == (running, waiting))


class Server(Client):
    """As a context manager it ends with SIGTERM, and checks the exit status."""

    def __init__(self, build, model, *flags, environment=None):
        command = [build / "keepquant", "serve", "-m", model, "--device", "cpu", "-t", 1, "--port", 0, *flags]
        variables = {**{k: v for k, v in os.environ.items() if k != "KEEPQUANT_API_KEY"}, **(environment or {})}
        self.process = subprocess.Popen(map(str, command), stderr=subprocess.PIPE, text=True, env=variables)
        self.log = ""
        while not (found := re.search(r"http://127.0.0.1:(\d+)/v1", self.log)):
            line = self.process.stderr.readline()
            assert line, self.log
            self.log += line
        super().__init__(int(found[1]))

    def resident_bytes(self):
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if self.process.returncode is None:
            self.process.kill() if failure else self.process.terminate()
            log = self.process.communicate(timeout=90)[1]
            assert failure or self.process.returncode == 0, log
