"""A model that says what a test wants, and the scripts and tools that the tests share."""

from itertools import pairwise
from pathlib import Path

import numpy as np
from support.checkpoints import read_gguf

import gguf

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
SCRIPTS = {
    "think": ["\n<think>\nLet me", " see é.\n</th", "ink>\n\nIt is", " no", "on.\x1b[2J"],
    "call": [
        "I will look.\n\n<tool",
        "_call>\n<function=weather>\n<parameter=city>\n007\n</parameter>\n",
        "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
        "\n<tool_call>\n<function=weather>\n</function>\n</tool_call>",
    ],
    "endless": ["la, "],  # its last piece follows itself
    "bird": [*"🦩".encode()],
    "stray": [0xA3, " goes on"],
    "tagged": ['<tool_call>\n{"name": "weather", ', '"arguments": {"city": "007", "days": 3}}\n</tool_call>'],
    "bare": ['{"name": "weather", ', '"parameters": {"city": "007", "days": 3}}'],
}


def scripted_model(program):
    """After the token [NAME], which its template writes for the variable `script`, it says SCRIPTS[NAME] and ends.

    Each piece of a script is a token, so no two may be alike: a new one, or as a number that byte's. Its layer adds
    nothing, so each token picks the next.
    """
    keys, tensors = read_gguf(program.synth("llama --layers 1"))
    shapes = {name: tuple(map(int, reversed(tensor.shape))) for name, tensor in tensors.items()}
    arrays = {name: np.full(shape, len(shape) == 1, np.float32) for name, shape in shapes.items()}
    tokens, end, width = (
        keys["tokenizer.ggml.tokens"],
        keys["tokenizer.ggml.eos_token_id"],
        shapes["token_embd.weight"][1],
    )
    first, steps = len(tokens), []
    for name, pieces in SCRIPTS.items():
        said = [f"[{name}]", *pieces]
        tokens += [piece for piece in said if isinstance(piece, str)]
        ids = [tokens.index(piece, first) if isinstance(piece, str) else piece for piece in said]
        steps += pairwise([*ids, ids[-1] if name == "endless" else end])
    keys["tokenizer.ggml.token_type"] += [gguf.TokenType.USER_DEFINED.value] * (len(tokens) - first)
    keys["llama.vocab_size"] = len(tokens)
    template = (Path(__file__).parent.parent / "data/chat/tools.jinja").read_text()
    keys["tokenizer.chat_template"] = template + "[{{ script }}]"

    embedding = arrays["token_embd.weight"] = np.zeros((len(tokens), width), np.float32)
    output = arrays["output.weight"] = np.zeros_like(embedding)
    for index, (token, successor) in enumerate(steps):
        embedding[token, index] = output[successor, index] = 4

    return program.saved(keys, {name: (None, array) for name, array in arrays.items()})
