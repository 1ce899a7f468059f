"""Puts the same requests to `keepquant serve` and to llama-server, and prints a Markdown table of medians.

    python bench/serving.py MODEL.gguf --keepquant build/keepquant --llama-server PATH -t 8

Both servers run on loopback without speculation, and take turns, so that a machine's drift falls on both. Every prompt
is new, so nothing is cached except in the next-turn test. `keepquant bench` gives the rate that serving should reach,
and runs straight after the request that it is compared with.
"""

import argparse
import http.client
import json
import random
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

SHORT_PROMPT = 2
CHECKPOINTS_PER_SLOT = 4
WORDS = ["the", "of", "and", "to", "in", "is", "it", "that", "was", "for", "on", "are", "as", "with", "his", "they"]


@dataclass
class Timing:
    start: float
    first: float
    end: float


@dataclass
class Server:
    port: int
    temperature: float


def connect(port: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", port, timeout=3600)


def is_ready(port: int) -> bool:
    with suppress(OSError):
        connection = connect(port)
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def serving(command: list[str]) -> Iterator[int]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_ready(port):
                if process.poll() is not None:
                    sys.exit(f"this did not start; run it to see why: {' '.join(command)}")
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def stream(server: Server, path: str, body: dict[str, Any], tokens: int) -> Timing:
    settings = {"max_tokens": tokens, "ignore_eos": True, "temperature": server.temperature}
    connection, start = connect(server.port), time.perf_counter()
    connection.request(
        "POST", path, json.dumps({**body, **settings, "stream": True, "stream_options": {"include_usage": True}})
    )
    response = connection.getresponse()
    events = [(time.perf_counter(), line[6:]) for line in response if line.startswith(b"data: {")]
    usage = json.loads(events[-1][1]).get("usage", {}) if events else {}
    if usage.get("completion_tokens") != tokens:
        sys.exit(f"the server on port {server.port} answered {response.status}, without {tokens} tokens: {events[-1:]}")
    return Timing(start, events[0][0], events[-1][0])


def together(server: Server, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
    """Generated tokens a second over the whole run, and the median milliseconds to the first token."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        timings = list(pool.map(lambda ids: stream(server, "/v1/completions", {"prompt": ids}, tokens), prompts))
    seconds = max(timing.end for timing in timings) - min(timing.start for timing in timings)
    return len(prompts) * tokens / seconds, 1000 * statistics.median(timing.first - timing.start for timing in timings)


def warm_up(server: Server, slots: int) -> None:
    """Writes every slot and checkpoint once, so that, as in `bench`, no timing includes the first use of a page."""
    for wave in range(CHECKPOINTS_PER_SLOT):
        together(server, [[256 + slot, 256 + wave] * 2 for slot in range(slots)], 2)


def next_turn(server: Server, text: str) -> float:
    """Milliseconds to the first token of a second turn. The first answer comes back changed."""
    turns = [("user", text), ("assistant", "I have read it."), ("user", "Now sum it up.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    stream(server, "/v1/chat/completions", {"messages": messages[:1]}, 8)
    timing = stream(server, "/v1/chat/completions", {"messages": messages}, 1)
    return 1000 * (timing.end - timing.start)


def measure(server: Server, options: argparse.Namespace, seed: int) -> Iterator[tuple[str, float]]:
    draw = random.Random(seed)

    def prompts(count: int, length: int) -> list[list[int]]:
        return [[draw.randrange(256, 500) for _ in range(length)] for _ in range(count)]

    for count in options.streams:
        yield decode_row(count), together(server, prompts(count, SHORT_PROMPT), options.n)[0]
        rate, wait = together(server, prompts(count, options.p), options.n)
        yield f"{count} at once, prompts of {options.p}: generated tokens/s", rate
        yield f"{count} at once, prompts of {options.p}: first token, ms", wait
    text = " ".join(draw.choices(WORDS, k=options.words))
    yield f"next turn after {options.words} words: first token, ms", next_turn(server, text)


def decode_row(count: int) -> str:
    return f"{count} at once, prompts of {SHORT_PROMPT}: generated tokens/s"


def keepquant_command(options: argparse.Namespace, command: str) -> list[str]:
    return [options.keepquant, command, "-m", options.model, "-t", str(options.t), "--device", options.device]


def bench_rate(options: argparse.Namespace, count: int) -> float:
    command = keepquant_command(options, "bench")
    command += ["-p", "0", "-n", str(options.n), "-npl", str(count), "-r", "1", "-o", "json"]
    return float(json.loads(subprocess.run(command, check=True, capture_output=True).stdout)[0]["avg_ts"])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--keepquant", default="build/keepquant")
    parser.add_argument("--llama-server", help="without it, keepquant is measured alone")
    parser.add_argument("--device", default="cpu", help="for any other, llama-server gets every layer on its GPU")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--words", type=int, default=1000, help="in the first message of the next-turn test")
    parser.add_argument("--temperature", type=float, default=0, help="above 0, the servers sample by their defaults")
    parser.add_argument("-t", type=int, default=2, help="threads")
    parser.add_argument("-p", type=int, default=512, help="tokens in a prompt")
    parser.add_argument("-n", type=int, default=128, help="tokens in an answer")
    parser.add_argument("-r", type=int, default=3, help="rounds")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    slots, context = max(options.streams), max(options.p + options.n, 2 * options.words) + 256
    ours = [*keepquant_command(options, "serve"), "--no-speculation", "-np", str(slots), "-c", str(context)]
    commands = {"keepquant": ours}
    if options.llama_server:
        sizes = ["-np", str(slots), "-c", str(slots * context)]
        placement = ["-t", str(options.t), "-ngl", "0" if options.device.startswith("cpu") else "999"]
        commands["llama-server"] = [options.llama_server, "-m", options.model, *sizes, *placement, "-fa", "on"]

    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def record(row: str, name: str, value: float) -> None:
        samples[row][name].append(value)
        print(f"{name}: {row}: {value:.1f}", file=sys.stderr)

    benched = {decode_row(count): count for count in options.streams}
    with ExitStack() as stack:
        servers = {
            name: Server(stack.enter_context(serving(command)), options.temperature)
            for name, command in commands.items()
        }
        for server in servers.values():
            warm_up(server, slots)
        for seed in range(options.r):
            for name, server in servers.items():
                for row, value in measure(server, options, seed):
                    record(row, name, value)
                    if name == "keepquant" and row in benched:
                        rate = bench_rate(options, benched[row])
                        record(row, "keepquant bench", rate)
                        record(row, "% of bench", 100 * value / rate)

    columns = [*commands, "keepquant bench", "% of bench"]
    print("| Test |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))
    for row, values in samples.items():
        cells = [f"{statistics.median(values[name]):.1f}" if values[name] else "" for name in columns]
        print(f"| {row} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
