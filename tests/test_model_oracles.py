"""Whole models against two outside implementations.

Tiny random models come from transformers, if it is installed, and from keepquant-synth. KEEPQUANT_LLAMA names an
installed llama.cpp: the folder that holds its include/ and lib/. KEEPQUANT_MODEL names a real, quantized GGUF file,
KEEPQUANT_MODEL_FOLDER its checkpoint, and KEEPQUANT_TEXT some thousands of words for its perplexity.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.program import write_gguf

import gguf

sys.path.insert(0, str(Path(__file__).parent.parent / "tools"))
from cache_divergence import LLAMA_8, LLAMA_16, OURS_8, OURS_16, divergences
from llama_battery import build_server, judge, llama_model, log_probabilities, record

VOCABULARY = 256
IDS = np.random.default_rng(0).integers(VOCABULARY, size=160).tolist()  # more than one span of attention

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
DENSE = {"intermediate_size": 512}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0}


def scaled(rope):
    return {"rope_parameters": {"rope_theta": 1e4, "original_max_position_embeddings": 128, **rope}}


def hybrid(ratio):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    return {
        "num_hidden_layers": 4,
        "head_dim": 256,
        "rope_parameters": {**rope, "mrope_interleaved": True},
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2 * ratio,
    }


MODELS = {
    "llama": ("llama", DENSE),
    "llama-tied-biased": ("llama", {**DENSE, "tie_word_embeddings": True, "attention_bias": True}),
    "llama-llama3-rope": ("llama", {**DENSE, **scaled(LLAMA3_ROPE)}),
    "qwen2": ("qwen2", DENSE),
    "qwen2-yarn": ("qwen2", {**DENSE, **scaled(YARN_ROPE)}),
    "qwen3": ("qwen3", {**DENSE, "head_dim": 128}),
    "qwen3-yarn": ("qwen3", {**DENSE, "head_dim": 128, **scaled(YARN_ROPE)}),
    "qwen3moe": ("qwen3_moe", {**EXPERTS, "head_dim": 128, "norm_topk_prob": True}),
    "qwen35-ratio1": ("qwen3_5_text", {**DENSE, **hybrid(1), "tie_word_embeddings": True}),
    "qwen35-ratio2": ("qwen3_5_text", {**DENSE, **hybrid(2)}),
    "qwen35-ratio3": ("qwen3_5_text", {**DENSE, **hybrid(3)}),
    "qwen35moe": ("qwen3_5_moe_text", {**EXPERTS, **hybrid(2), "shared_expert_intermediate_size": 512}),
}

TOKENIZER = {
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "Ċ": 3}, "merges": ["a b"]},
}

# Only the rounding of the attention cache separates two F32 runs.
F32_ERROR = 1e-3
# Both quantized paths round activations alike but not identically, so their errors are two draws of one size.
QUANTIZED_MARGIN = 1.1


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def errors(logits, exact):
    """The relative error at each position."""
    return np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)


def save_random_model(name, folder, change=None):
    """Returns the model's logits. Every parameter is random, so none can be dropped or misplaced unnoticed."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model_type, settings = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{**COMMON, **settings})
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for key, parameter in model.named_parameters():
        if key.endswith(("A_log", "dt_bias")):
            parameter.normal_(-1.5, 1)  # from heads that forget at once to heads that remember the whole text
        elif parameter.ndim == 1:
            parameter.add_(0.3 * torch.randn_like(parameter))
        else:
            parameter.normal_(0, parameter.shape[-1] ** -0.5)
    if change:
        change(model)
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    return model(torch.tensor([IDS])).logits[0].numpy()


def convert(build, folder, mix):
    path = folder / f"{mix}.gguf"
    if not path.exists():
        run(build / "keepquant", "quantize", folder, path, mix)
    return path


def our_logits(build, model):
    output = model.with_suffix(".logits")
    run(build / "keepquant", "logits", "-m", model, "--ids", ",".join(map(str, IDS)), "-o", output)
    return np.fromfile(output, np.float32).reshape(len(IDS), -1)


def dequantized(model):
    """The same weights as F32, decoded by the gguf package."""
    path, reader = model.with_suffix(".float"), gguf.GGUFReader(model)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    write_gguf(writer)
    return path


@pytest.fixture(scope="module")
def server(path_from, tmp_path_factory):
    return build_server(path_from("KEEPQUANT_LLAMA"), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def llama_logits(server):
    def logits(model):
        with llama_model(server, model) as feed:
            return feed(0, IDS)

    return logits


@pytest.fixture(scope="module", params=MODELS)
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_random_model(request.param, folder)


def check_quantized(build, llama_logits, model):
    """Medians, because any rounding may send a few tokens to other experts."""
    exact = llama_logits(dequantized(model))
    ours, theirs = (np.median(errors(logits, exact)) for logits in (our_logits(build, model), llama_logits(model)))
    print(f"against float: keepquant {ours:.2e}, llama.cpp {theirs:.2e}")
    assert ours <= QUANTIZED_MARGIN * theirs


def test_f32_agrees_with_transformers(build, checkpoint):
    folder, exact = checkpoint
    worst = errors(our_logits(build, convert(build, folder, "F32")), exact).max()
    print(f"worst position: {worst:.2e}")
    assert worst < F32_ERROR


def test_f32_is_as_near_transformers_as_llama_cpp_is(build, llama_logits, checkpoint):
    folder, exact = checkpoint
    model = convert(build, folder, "F32")
    ours, theirs = (np.median(errors(logits, exact)) for logits in (our_logits(build, model), llama_logits(model)))
    print(f"against transformers: keepquant {ours:.2e}, llama.cpp {theirs:.2e}")
    assert ours <= theirs < 5 * F32_ERROR  # so llama.cpp reads our file as the same model, too


def test_quantized_is_as_near_float_as_llama_cpp_is(build, llama_logits, checkpoint):
    check_quantized(build, llama_logits, convert(build, checkpoint[0], "Q4_K_M"))


@pytest.mark.parametrize(
    "arguments",
    [
        "llama --mix Q8_0",
        "qwen2 --mix Q4_0",
        "qwen3 --mix Q4_K_M --tied 1",
        "qwen3moe --mix IQ4_XS",
        "qwen35 --mix UD-Q2_K_XL --value-heads 6 --mtp 1",
        "qwen35moe --mix UD-Q4_K_M",
    ],
)
def test_published_mixes_are_as_near_float_as_llama_cpp_is(build, llama_logits, tmp_path, arguments):
    preset, *options = arguments.split()
    run(build / "keepquant-synth", preset, tmp_path / "model.gguf", *options)
    check_quantized(build, llama_logits, tmp_path / "model.gguf")


def test_delta_net_keys_as_small_as_epsilon(build, tmp_path):
    """Here x / sqrt(sum + epsilon) and x / max(sqrt(sum), epsilon) are far apart."""

    def shrink_queries_and_keys(model):
        for layer in model.model.layers[:3]:
            layer.linear_attn.conv1d.weight[: 2 * layer.linear_attn.key_dim] *= 2e-4

    exact = save_random_model("qwen35-ratio2", tmp_path, shrink_queries_and_keys)
    assert errors(our_logits(build, convert(build, tmp_path, "F32")), exact).max() < F32_ERROR


def test_real_perplexity_is_within_half_a_percent_of_llama_cpps(build, server, path_from):
    arguments, chunk = ["-m", path_from("KEEPQUANT_MODEL"), "-f", path_from("KEEPQUANT_TEXT")], 512
    ours = json.loads(run(build / "keepquant", "perplexity", *arguments, "--json"))
    ids, losses = json.loads(run(build / "keepquant", "tokenize", *arguments)), []
    start = json.loads(run(build / "keepquant", "tokenize", *arguments[:2], "-p", ""))
    with llama_model(server, arguments[1]) as feed:
        for first in range(0, ours["chunks"] * chunk, chunk):
            tokens = start + ids[first + len(start) : first + chunk]
            rows = log_probabilities(feed(0, tokens))
            losses += [-rows[i, tokens[i + 1]] for i in range(chunk // 2, chunk - 1)]
    theirs = np.exp(np.mean(losses))
    print(f"perplexity: keepquant {ours['perplexity']:.4f}, llama.cpp {theirs:.4f}")
    assert ours["perplexity"] == pytest.approx(theirs, rel=0.005)


def test_real_8_bit_cache_diverges_no_more_than_llama_cpps(build, server, path_from, tmp_path):
    """With float weights, since rounded activations turn any small change into a larger one than the cache's."""
    model = tmp_path / "model.gguf"
    run(build / "keepquant", "quantize", path_from("KEEPQUANT_MODEL_FOLDER"), model, "F16")
    ids = json.loads(run(build / "keepquant", "tokenize", "-m", model, "-f", path_from("KEEPQUANT_TEXT")))
    found = divergences(build / "keepquant", server, model, np.reshape(ids[:1024], (4, 256)).tolist())
    ours, theirs = found[OURS_8, OURS_16].mean(), found[LLAMA_8, LLAMA_16].mean()
    print(f"KL divergence: keepquant {ours:.2e}, llama.cpp {theirs:.2e}")
    assert 0 < ours <= theirs


def test_real_battery(build, server, path_from, tmp_path):
    model = path_from("KEEPQUANT_MODEL")
    battery = [build / "keepquant", "battery", "-m", model]
    run(*battery, "--expand", "--record", tmp_path / "float")
    with llama_model(server, model) as feed:
        (tmp_path / "llama").write_bytes(record(feed, json.loads(run(*battery, "--prompts"))))
        theirs = judge(feed, (tmp_path / "float").read_bytes())
    assert json.loads(run(*battery, "--oracle", tmp_path / "llama", "--json"))["max_gap"] <= 0.5

    ours = json.loads(run(*battery, "--oracle", tmp_path / "float", "--max-gap", "100", "--json"))
    assert ours["max_gap"] <= max(0.5, theirs["max_gap"])
    assert ours["kl_divergence"] <= QUANTIZED_MARGIN * theirs["kl_divergence"]
