"""The server through OpenAI's own client. KEEPQUANT_MODEL names a real instruction model."""

import json

import pytest
from support.scripted import TOOLS, scripted_model
from support.server import Server, asking

openai = pytest.importorskip("openai")

QUESTION = asking(
    "What is the capital of France? Answer in one sentence.", model="any", temperature=0, max_completion_tokens=100
)


def client_of(server, key="key"):
    return openai.OpenAI(base_url=server.url, api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def server(build, path_from):
    with Server(build, path_from("KEEPQUANT_MODEL"), "-c", 1024, "--api-key", "key") as running:
        yield running


def test_a_conversation(server):
    with client_of(server) as client:
        first = client.chat.completions.create(**QUESTION, logprobs=True, top_logprobs=2)
        choice = first.choices[0]
        assert "Paris" in choice.message.content and choice.finish_reason == "stop"
        assert bytes(byte for item in choice.logprobs.content for byte in item.bytes).decode() == choice.message.content
        assert all(item.token == item.top_logprobs[0].token for item in choice.logprobs.content)

        messages = [
            *QUESTION["messages"],
            choice.message,
            {"role": "user", "content": "And what is the capital of Italy?"},
        ]
        second = client.chat.completions.create(**{**QUESTION, "messages": messages})
        assert "Rome" in second.choices[0].message.content
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_a_seeded_stream_equals_the_whole_answer(server):
    sampled = {**QUESTION, "temperature": 1.2, "seed": 5}
    with client_of(server) as client:
        whole = client.chat.completions.create(**sampled)
        *chunks, last = client.chat.completions.create(**sampled, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert last.usage.completion_tokens == whole.usage.completion_tokens


def test_a_text_with_a_stop_string(server):
    with client_of(server) as client:
        answer = client.completions.create(model="any", prompt="1, 2, 3, 4,", temperature=0, stop=" 8", logprobs=1)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (" 5, 6, 7,", "stop")


def test_models_and_errors(server):
    with client_of(server) as client:
        assert [model.owned_by for model in client.models.list()] == ["keepquant"]
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(**QUESTION, n=2)
        assert refusal.value.param == "n"
    with client_of(server, "wrong") as client, pytest.raises(openai.AuthenticationError):
        client.models.list()


def test_a_round_of_streamed_tool_calls(build, program):
    with Server(build, scripted_model(program), "-c", 1024) as server:
        client = client_of(server)
        request = {**QUESTION, "tools": TOOLS, "extra_body": {"chat_template_kwargs": {"script": "call"}}}
        state = pytest.importorskip("openai.lib.streaming.chat").ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**request, stream=True):
            state.handle_chunk(chunk)
        choice = state.get_final_completion().choices[0]
        calls = choice.message.tool_calls
        assert [json.loads(call.function.arguments) for call in calls] == [{"city": "007", "days": 3}, {}]
        assert choice.finish_reason == "tool_calls" and calls[0].id != calls[1].id

        request["messages"] = [*QUESTION["messages"], choice.message]
        request["messages"] += [{"role": "tool", "tool_call_id": call.id, "content": "21"} for call in calls]
        request["extra_body"]["chat_template_kwargs"]["script"] = "think"
        assert client.chat.completions.create(**request).choices[0].message.reasoning_content == "Let me see é."
