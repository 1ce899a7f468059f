"""Through the server, prompt reuse and speculation save work and change no logprob. On tiny hybrid models."""

import pytest
from support.program import HYBRID
from support.scripted import TOOLS
from support.server import CHAT, Server, asking

SAMPLED = {"temperature": 1.5, "seed": 7, "max_tokens": 24, "ignore_eos": True, "logprobs": True, "top_logprobs": 2}
NEXT_TURN = [{"role": "assistant", "content": "not what it said"}, {"role": "user", "content": "and?"}]
NARROW = (
    f"{HYBRID} --mix Q8_0 --width 64 --ffn 64 --heads 1 --kv-heads 1 --head-size 32 "
    "--key-heads 1 --value-heads 1 --state-size 32"
)


def ask(server, messages, **parameters):
    """The choices, the prompt's length, and how much of it was cached."""
    answer = server.answer(CHAT, {"messages": messages, **SAMPLED, **parameters})
    usage = answer["usage"]
    return answer["choices"], usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("bits", [16, 8])
def test_warm_equals_cold(build, program, bits):
    model = program.synth(HYBRID)
    first = asking("a long story " * 40)["messages"]
    second = first + NEXT_TURN
    edited = [*second[:-1], {"role": "user", "content": "or?"}]
    flags = ("-c", 1024, "--cache-bits", bits)
    with Server(build, model, *flags) as server:
        warm = [ask(server, messages) for messages in (first, first, second, edited)]
    with Server(build, model, *flags, "--checkpoints", 0) as server:
        cold = [ask(server, messages) for messages in (first, first, second, edited)]
    assert cold == [(choices, length, 0) for choices, length, _ in warm]
    length, cached = warm[0][1], [cached for _, _, cached in warm]
    assert cached[:3] == [0, length - 1, length - 1] and cached[3] > length


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("drafter", ["", " --mtp 1"], ids=["look-up", "mtp"])
def test_speculation_on_equals_off(build, program, bits, drafter):
    def answers(*flags):
        with Server(build, program.synth(HYBRID + drafter), "-c", 1024, "--cache-bits", bits, *flags) as server:
            messages = asking("a b c " * 20)["messages"]
            said = [ask(server, messages, temperature=heat, max_tokens=150)[0] for heat in (0, 0.3, 1.5)]
            return said, server.metric("drafted_tokens_total")

    (plain, none), (speculated, drafted) = answers("--no-speculation"), answers("--drafts", 4)
    assert speculated == plain and none == 0 < drafted


def test_the_next_turn_of_30000_tokens_computes_only_its_new_tokens(build, program):
    model = program.synth(NARROW)
    turns = [{"role": ("user", "assistant")[i % 2], "content": f"{i} " + "xq7~" * 181} for i in range(41)]
    with Server(build, model, "-c", 32768, "--parallel", 2) as server:
        _, length, _ = ask(server, turns)
        ask(server, asking("Another conversation comes between.")["messages"])
        warm, longer, cached = ask(server, turns + NEXT_TURN)
    assert length >= 30_000 and cached == length - 1
    with Server(build, model, "-c", 32768, "--parallel", 1) as server:
        assert ask(server, turns + NEXT_TURN) == (warm, longer, 0)


def test_an_agents_conversation_stays_cached_under_the_template_of_qwen35(build, program, path_from):
    """That template drops earlier reasoning, and raises an error at a system message that is not the first."""
    template = path_from("KEEPQUANT_TEMPLATES") / "Qwen3.5-4B.jinja"
    opener = program.json("tokenize", "-m", program.synth(HYBRID), "-p", "\n<|im_start|>assistant\n<think>\n")
    messages, read = [{"role": "developer", "content": "Be brief."}], len(opener)
    with Server(build, program.synth(HYBRID), "-c", 4096, "--chat-template-file", template) as server:
        for turn in range(3):
            messages += [{"role": "user", "content": "And?"}, {"role": "system", "content": f"It is turn {turn}."}]
            choices, length, cached = ask(server, messages, tools=TOOLS)
            assert cached == read - len(opener)
            messages, read = [*messages, choices[0]["message"]], length
