"""The server's answers, on tiny models."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.program import HYBRID
from support.scripted import SCRIPTS, TOOLS, scripted_model
from support.server import CHAT, TEXT, Server, asking

SAMPLED = {"temperature": 1.5, "seed": 7, "max_tokens": 24, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(program):
    return program.synth(HYBRID)


@pytest.fixture(scope="module")
def server(build, model):
    with Server(build, model, "-c", 1024, "--alias", "tiny") as running:
        yield running


@pytest.fixture(scope="module")
def scripted(build, program):
    with Server(build, scripted_model(program), "-c", 1024) as running:
        yield running


def choice_of(client, path, body):
    return client.answer(path, body)["choices"][0]


def saying(script, **parameters):
    return asking("?", chat_template_kwargs={"script": script}, **parameters)


def joined(events, key):
    return "".join(event["choices"][0]["delta"].get(key) or "" for event in events)


def test_a_completion_is_what_run_prints(server, program, model):
    flags = ("--temp", 1.5, "--seed", 7, "-n", 24, "--ignore-eos", "--top-k", 9, "--repeat-penalty", 1.3)
    answer = server.answer(TEXT, {"prompt": "once", "model": "any", "top_k": 9, "repeat_penalty": 1.3, **SAMPLED})
    assert answer["choices"][0]["text"] + "\n" == program.output("run", "-m", model, "-p", "once", *flags)
    assert (answer["model"], answer["choices"][0]["finish_reason"]) == ("tiny", "length")
    prompt = program.json("tokenize", "-m", model, "-p", "once")
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["total_tokens"]) == (len(prompt), len(prompt) + 24)


def test_the_seed_decides_and_is_random_without_one(server):
    def text(seed):
        return choice_of(server, TEXT, {"prompt": "a", **SAMPLED, "seed": seed})["text"]

    assert text(1) == text(1)
    assert len({text(1), text(2), text(None), text(None)}) == 4


def test_a_stream_adds_up_to_the_whole_answer(server):
    body = asking("熊?", logprobs=True, top_logprobs=2, **SAMPLED)
    whole = server.answer(CHAT, body)
    *events, last = server.events(CHAT, {**body, "stream_options": {"include_usage": True}})
    choices = [event["choices"][0] for event in events]
    assert joined(events, "content") == whole["choices"][0]["message"]["content"]
    assert joined(events, "role") == "assistant"
    assert [item for c in choices for item in c["logprobs"]["content"]] == whole["choices"][0]["logprobs"]["content"]
    assert [c["finish_reason"] for c in choices] == [None] * 24 + ["length"]
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], whole["usage"]["total_tokens"])


def test_logprobs_come_from_the_raw_logits(server, program, model):
    logprobs = choice_of(server, TEXT, {"prompt": [5, 300, 17], "logprobs": 3, **SAMPLED})["logprobs"]
    logits = program.logits(model, ids="5,300,17")[-1].astype(np.float64)
    expected = np.sort(logits - np.log(np.exp(logits).sum()))[:-4:-1]
    np.testing.assert_allclose(list(logprobs["top_logprobs"][0].values()), expected, atol=1e-5)
    assert len(logprobs["tokens"]) == len(logprobs["token_logprobs"]) == len(logprobs["text_offset"]) == 24


def test_an_answer_is_the_same_alone_among_others_and_from_the_cache(server):
    bodies = [asking("tell " * i, logprobs=True, **SAMPLED) for i in range(1, 120, 10)]
    alone = [choice_of(server, CHAT, body) for body in bodies]
    with ThreadPoolExecutor(len(bodies)) as pool:
        assert list(pool.map(lambda body: choice_of(server, CHAT, body), bodies)) == alone


def test_a_full_context_ends_the_answer_and_a_longer_prompt_is_refused(server):
    answer = server.answer(TEXT, {"prompt": [7] * 1020, **SAMPLED})
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["completion_tokens"]) == ("length", 5)
    status, refusal = server.call(TEXT, {"prompt": [7] * 1025})
    assert (status, refusal["error"]["code"]) == (400, "context_length_exceeded")


def test_reasoning_comes_apart(scripted):
    answer = scripted.answer(CHAT, saying("think", logprobs=True))
    choice, events = answer["choices"][0], scripted.events(CHAT, saying("think"))
    assert choice["message"] == {
        "role": "assistant",
        "content": "It is noon.\x1b[2J",
        "reasoning_content": "Let me see é.",
    }
    assert all(joined(events, key) == value for key, value in choice["message"].items())
    assert [item["token"] for item in choice["logprobs"]["content"]] == SCRIPTS["think"]
    assert (choice["finish_reason"], answer["usage"]["completion_tokens"]) == ("stop", 6)


@pytest.mark.parametrize(
    "script, limit, text, reason",
    [("bird", 9, "🦩", "stop"), ("bird", 3, "\ufffd", "length"), ("stray", 9, "\ufffd goes on", "stop")],
)
def test_broken_characters_are_replaced_alike_in_a_stream(scripted, script, limit, text, reason):
    body = saying(script, max_tokens=limit, logprobs=True)
    choice, events = choice_of(scripted, CHAT, body), scripted.events(CHAT, body)
    assert (choice["message"]["content"], choice["finish_reason"]) == (text, reason)
    assert (joined(events, "content"), events[-1]["choices"][0]["finish_reason"]) == (text, reason)


def test_a_stop_string_across_tokens_never_shows(scripted):
    answer = scripted.answer(CHAT, saying("think", stop=["never", "is n"], ignore_eos=True))
    assert (answer["choices"][0]["message"]["content"], answer["choices"][0]["finish_reason"]) == ("It ", "stop")
    assert answer["usage"]["completion_tokens"] == 4
    assert joined(scripted.events(CHAT, saying("think", stop="is n")), "content") == "It "


def test_tool_calls(scripted):
    def outcome(**parameters):
        choice = choice_of(scripted, CHAT, saying("call", tools=TOOLS, **parameters))
        calls = choice["message"].get("tool_calls", [])
        arguments = [json.loads(call["function"]["arguments"]) for call in calls]
        return choice["message"]["content"], arguments, choice["finish_reason"]

    assert outcome() == ("I will look.", [{"city": "007", "days": 3}, {}], "tool_calls")
    assert outcome(parallel_tool_calls=False) == ("I will look.", [{"city": "007", "days": 3}], "tool_calls")
    assert outcome(tool_choice="none") == ("".join(SCRIPTS["call"]), [], "stop")
    assert outcome(max_tokens=2) == ("".join(SCRIPTS["call"][:2]), [], "length")


@pytest.mark.parametrize(
    "name, script",
    [
        ("Qwen3.5-4B", "call"),
        ("Qwen3-Coder", "call"),
        ("Qwen-Qwen3-0.6B", "tagged"),
        ("Qwen-Qwen2.5-7B-Instruct", "tagged"),
        ("meta-llama-Llama-3.1-8B-Instruct", "bare"),
        ("meta-llama-Llama-3.2-3B-Instruct", "bare"),
        ("meta-llama-Llama-3.3-70B-Instruct", "bare"),
    ],
)
def test_tool_calls_under_a_published_template(build, program, path_from, name, script):
    template = program.new_path()
    template.write_text((path_from("KEEPQUANT_TEMPLATES") / f"{name}.jinja").read_text() + f"[{script}]")
    with Server(build, scripted_model(program), "-c", 4096, "--chat-template-file", template) as server:
        body = asking("?", tools=TOOLS, parallel_tool_calls=False)
        message = choice_of(server, CHAT, body)["message"]
        assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": "007", "days": 3}
        body["messages"] += [message, {"role": "tool", "content": "21"}, {"role": "system", "content": "late"}]
        assert choice_of(server, CHAT, body)["finish_reason"] == "tool_calls"


def test_models_health_and_metrics(server):
    assert server.answer("/health") == {"status": "ok"}
    assert server.answer("/v1/models")["data"] == [server.answer("/v1/models/org/any")]
    names = ["generated_tokens_total", "prompt_tokens_total", 'time_to_first_token_seconds_bucket{le="+Inf"}']
    before = [server.metric(name) for name in names]
    server.answer(TEXT, {"prompt": [1, 2, 3], **SAMPLED})
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [24, 3, 1]


def test_parameters_that_ask_for_nothing_pass(server):
    neutral = {"n": 1, "logit_bias": {}, "tools": [], "stop": None, "audio": None, "user": "u", "top_p": 1}
    neutral["stream_options"] = {"include_usage": None}
    assert server.answer(CHAT, b"\xef\xbb\xbf" + json.dumps(asking("a\0[{", max_tokens=2.0, **neutral)).encode())


def test_a_limit_of_minus_one_is_none(server):
    assert server.answer(TEXT, {"prompt": [7] * 1000, **SAMPLED, "max_tokens": -1})["usage"]["completion_tokens"] == 25


def test_half_of_a_surrogate_pair_is_a_replacement_character(server):
    def outcome(prompt):
        return choice_of(server, TEXT, {"prompt": prompt, "logprobs": 0, **SAMPLED})

    assert outcome("\udda9\ud83e🦩\\ud83e \ud83e") == outcome("\ufffd\ufffd🦩\\ud83e \ufffd")
    assert outcome("🦩") != outcome("\ufffd\ufffd") and outcome("\\ud83e") != outcome("\\ufffd")


def test_minus_one_means_no_limit(server):
    def outcome(**settings):
        return choice_of(server, TEXT, {"prompt": "a b c", **SAMPLED, "presence_penalty": 9, **settings})

    assert outcome(top_k=-1) == outcome(top_k=0)
    assert outcome(repeat_last_n=-1) == outcome(repeat_last_n=9999) != outcome(repeat_last_n=0)
