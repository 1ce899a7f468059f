"""`keepquant quantize` on tiny checkpoints, read back with llama.cpp's gguf package."""

import json
import resource
import signal
import subprocess

import numpy as np
import pytest
from support import checkpoints as c

import gguf

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "qwen3_5_moe_text": gguf.MODEL_ARCH.QWEN35MOE,
}


@pytest.fixture
def quantize(build, tmp_path):
    """Writes the files, where None leaves one out and a dict is JSON, and converts them."""

    def run(files, mix="F32", **options):
        folder = tmp_path / "model"
        folder.mkdir(exist_ok=True)
        for stale in folder.iterdir():
            stale.unlink()
        for name, data in files.items():
            if data is not None:
                (folder / name).write_bytes(json.dumps(data).encode() if isinstance(data, dict) else data)
        command = [build / "keepquant", "quantize", folder, tmp_path / "out.gguf", mix]
        return subprocess.run(command, capture_output=True, text=True, **options)

    return run


@pytest.fixture
def convert(quantize, tmp_path):
    def run(files, mix="F32"):
        result = quantize(files, mix)
        assert result.returncode == 0, result.stderr
        return c.read_gguf(tmp_path / "out.gguf")

    return run


def llama(tensors=None, **settings):
    return c.checkpoint_files(c.config_of("llama") | settings, tensors or c.tensors_of("llama"))


def tile_value_heads(tensor, each):
    """The last rows go from [key head][copy] to [copy][key head]."""
    rest, values = np.split(tensor, [len(tensor) - c.VALUE_HEADS * each])
    tiled = values.reshape(c.KEY_HEADS, c.VALUE_HEADS // c.KEY_HEADS, -1).swapaxes(0, 1)
    return np.concatenate([rest, tiled.reshape(values.shape)])


def as_llama_cpp_wants(model_type, name, tensor):
    if model_type == "llama" and ("q_proj" in name or "k_proj" in name):
        return tensor.reshape(len(tensor) // c.HEAD, 2, c.HEAD // 2, -1).swapaxes(1, 2).reshape(tensor.shape)
    if "linear_attn" not in name:
        return tensor + 1 if "3_5" in model_type and "norm" in name else tensor
    if "out_proj" in name:
        return tile_value_heads(tensor.T, c.STATE).T
    if "A_log" in name:
        tensor = -np.exp(tensor.astype(np.float64)).astype(np.float32)
    return tensor if "norm" in name else tile_value_heads(tensor, 1 if len(tensor) == c.VALUE_HEADS else c.STATE)


def stack_experts(tensors):
    stacked = {}
    for name, tensor in tensors.items():
        scope, _, rest = name.partition(".experts.")
        if rest == "gate_up_proj":
            for part, half in zip(("gate", "up"), np.split(tensor, 2, axis=1), strict=True):
                stacked[f"{scope}.experts.{part}_proj.weight"] = half
        elif rest[:1].isdigit():
            stacked.setdefault(f"{scope}.experts.{rest[2:]}", []).append(tensor)
        else:
            stacked[name + ".weight" * bool(rest)] = tensor
    return {name: np.array(tensor) for name, tensor in stacked.items()}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_every_tensor_arrives_in_llama_cpps_order(convert, model_type):
    stored = c.tensors_of(model_type)
    metadata, tensors = convert(c.checkpoint_files(c.config_of(model_type), stored))
    names = gguf.get_tensor_name_map(ARCHITECTURES[model_type], 2)
    for name, tensor in stack_experts(stored).items():
        found = tensors.pop(names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias")))
        np.testing.assert_array_equal(found.data, as_llama_cpp_wants(model_type, name, tensor).squeeze(), name)
    assert not tensors
    architecture = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[model_type]]
    assert metadata["general.architecture"] == architecture
    assert metadata[f"{architecture}.rope.freq_base"] == 50000
    assert metadata[f"{architecture}.rope.dimension_count"] == (c.HEAD // 4 if "3_5" in model_type else c.HEAD)
    assert metadata.get(f"{architecture}.full_attention_interval") == (2 if "3_5" in model_type else None)


def test_published_qwen35_layout_with_vision_and_mtp(convert):
    plain = c.tensors_of("qwen3_5", mtp=True)
    stored = {name.replace("model.", "model.language_model."): tensor for name, tensor in plain.items()}
    stored["model.visual.merger.weight"] = np.ones(3, np.float32)
    text = c.config_of("qwen3_5_text") | {"rope_parameters": {"rope_theta": 1e7, "rope_type": "default"}}
    metadata, tensors = convert(c.checkpoint_files({"model_type": "qwen3_5", "text_config": text}, stored))
    assert (metadata["qwen35.block_count"], metadata["qwen35.nextn_predict_layers"]) == (3, 1)
    assert metadata["qwen35.rope.freq_base"] == 1e7
    assert len(tensors) == len(plain)
    np.testing.assert_array_equal(tensors["blk.2.nextn.hnorm.weight"].data, plain["mtp.pre_fc_norm_hidden.weight"] + 1)
    np.testing.assert_array_equal(tensors["blk.2.attn_v.weight"].data, plain["mtp.layers.0.self_attn.v_proj.weight"])


def test_storage_does_not_change_the_result(convert, tmp_path):
    def converted(files):
        convert(files, "Q4_K_M")
        return (tmp_path / "out.gguf").read_bytes()

    expected = converted(llama())
    for dtype, shards in (("F32", 1), ("F16", 3)):
        assert converted(c.checkpoint_files(c.config_of("llama"), c.tensors_of("llama"), dtype, shards)) == expected
    from_windows = b"\xef\xbb\xbf" + json.dumps(c.config_of("llama"), indent=1).replace("\n", "\r\n").encode()
    assert converted(llama() | {"config.json": from_windows}) == expected


@pytest.mark.parametrize(
    "mix, query, late_value, down, most_error",
    [
        ("q4_k_m", "Q4_K", "Q6_K", "Q8_0", 0.07),
        ("Q5_K_M", "Q5_K", "Q6_K", "Q8_0", 0.035),
        ("Q8_0", "Q8_0", "Q8_0", "Q8_0", 0.005),
        ("F16", "F16", "F16", "F16", 0),
        ("BF16", "BF16", "BF16", "BF16", 0),
    ],
)
def test_mixes(convert, mix, query, late_value, down, most_error):
    exact = {name: tensor.data.copy() for name, tensor in convert(llama())[1].items()}
    tensors = convert(llama(), mix)[1]
    stems = ("attn_q", "attn_v", "ffn_down", "attn_norm")
    assert [tensors[f"blk.1.{stem}.weight"].tensor_type.name for stem in stems] == [query, late_value, down, "F32"]
    for name, tensor in tensors.items():
        assert np.linalg.norm(c.floats_of(tensor) - exact[name]) <= most_error * np.linalg.norm(exact[name]), name


def test_a_tied_head_is_stored_once(convert):
    stored = c.tensors_of("llama")
    assert "output.weight" in convert(llama(stored, tie_word_embeddings=True))[1]
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"]
    assert "output.weight" not in convert(llama(stored, tie_word_embeddings=True))[1]
    del stored["lm_head.weight"]
    assert convert(llama(stored, tie_word_embeddings=True), "Q4_K_M")[1]["token_embd.weight"].tensor_type.name == "Q6_K"


def test_rope_scaling(convert):
    scaling = {"factor": 8.0, "original_max_position_embeddings": 128, "low_freq_factor": 1, "high_freq_factor": 4}
    factors = convert(llama(rope_scaling=scaling | {"rope_type": "llama3"}))[1]["rope_freqs.weight"].data
    smooth = (128 / (2 * np.pi * 50000 ** (4 / c.HEAD)) - 1) / 3
    np.testing.assert_allclose(factors, [1, 1, 1 / ((1 - smooth) / 8 + smooth), 8, 8, 8, 8, 8], rtol=1e-6)
    metadata = convert(llama(rope_scaling=scaling | {"type": "yarn"}))[0]
    written = [metadata[f"llama.rope.scaling.{key}"] for key in ("type", "factor", "original_context_length")]
    assert written == ["yarn", 8, 128]


def test_byte_level_tokenizer_and_template(convert):
    extra = {
        "chat_template.jinja": "{{ 'é' }}".encode(),
        "generation_config.json": {"eos_token_id": [4, 5], "top_k": 7},
    }
    metadata = convert(llama() | extra)[0]
    assert metadata["tokenizer.ggml.tokens"][:7] == ["a", "b", "Ġ", "ab", "<|end|>", "<think>", "[PAD6]"]
    assert metadata["tokenizer.ggml.token_type"] == [1, 1, 1, 1, 3, 4] + [5] * (c.VOCABULARY - 6)
    keys = ("model", "pre", "merges", "eos_token_id", "eot_token_id", "add_bos_token")
    assert [metadata[f"tokenizer.ggml.{key}"] for key in keys] == ["gpt2", "gpt-2", ["a b"], 4, 5, False]
    assert (metadata["tokenizer.chat_template"], metadata["general.sampling.top_k"]) == ("{{ 'é' }}", 7)


def test_sentencepiece_tokenizer(convert):
    pieces = ["<unk>", "<s>", "<0x0A>", "▁", "a", "aa", "▁a"]
    model = {"vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": ["▁ a", "a a"], "unk_token": "<unk>"}
    tokenizer = {
        "model": model | {"byte_fallback": True},
        "added_tokens": [{"id": i, "content": pieces[i], "special": True} for i in (0, 1)],
        "pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "first"},
        "post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {}}]},
    }
    settings = {"chat_template": [{"name": "tools", "template": "no"}, {"name": "default", "template": "yes"}]}
    metadata = convert(llama() | {"tokenizer.json": tokenizer, "tokenizer_config.json": settings})[0]
    assert metadata["tokenizer.ggml.token_type"][:7] == [2, 3, 6, 1, 1, 1, 1]
    assert metadata["tokenizer.ggml.scores"][5:7] == [-1, 0]
    keys = ("model", "bos_token_id", "add_bos_token", "add_eos_token", "add_space_prefix")
    assert [metadata[f"tokenizer.ggml.{key}"] for key in keys] == ["llama", 1, True, False, True]
    assert metadata["tokenizer.chat_template"] == "yes"


def with_shared_bytes(weights):
    """Every tensor starts where the first does."""
    end = 8 + int.from_bytes(weights[:8], "little")
    header = json.loads(weights[8:end])
    del header["__metadata__"]
    for entry in header.values():
        entry["data_offsets"] = [0, entry["data_offsets"][1] - entry["data_offsets"][0]]
    return weights[:8] + json.dumps(header).encode().ljust(end - 8) + weights[end:]


WEIGHTS = llama()["model.safetensors"]
BAD_FOLDERS = {
    "has no config.json": lambda: llama() | {"config.json": None},
    "has no tokenizer.json": lambda: llama() | {"tokenizer.json": None},
    "has no model.safetensors": lambda: llama() | {"model.safetensors": None},
    "config.json is damaged": lambda: llama() | {"config.json": b'{"model_type": '},
    "maximum parsing depth": lambda: llama() | {"config.json": b"[" * 2049 + b"]" * 2049},
    "limit of 100 MiB": lambda: llama() | {"model.safetensors": (101 << 20).to_bytes(8, "little") + b"{"},
    "tokenizer.json is an HTML": lambda: llama() | {"tokenizer.json": b"<!DOCTYPE html>"},
    "git lfs pull": lambda: llama() | {"model.safetensors": b"version https://git-lfs.github.com/spec/v1\n"},
    f"has {len(WEIGHTS) - 1} bytes and needs {len(WEIGHTS)}": lambda: llama() | {"model.safetensors": WEIGHTS[:-1]},
    "has 5 bytes and needs at least": lambda: llama() | {"model.safetensors": WEIGHTS[:5]},
    "repeated or misplaced": lambda: llama() | {"model.safetensors": with_shared_bytes(WEIGHTS)},
    "one elsewhere": lambda: llama() | {"model.safetensors.index.json": {"weight_map": {"a": "../other"}}},
    "model_type is gpt2": lambda: llama(model_type="gpt2"),
    "already quantized": lambda: llama(quantization_config={"bits": 4}),
    "hidden_act": lambda: llama(hidden_act="gelu"),
    "rope_type": lambda: llama(rope_scaling={"type": "longrope"}),
    "layer_types": lambda: llama(layer_types=["full_attention", "sliding_attention"]),
    "whole number for hidden_size": lambda: llama(hidden_size="wide"),
    "layer count is 1000000": lambda: llama(num_hidden_layers=10**6),
    "a multiple of 3": lambda: llama(num_key_value_heads=3),
    "as config.json implies": lambda: llama(intermediate_size=64),
    "lacks the tensor model.layers.2": lambda: llama(num_hidden_layers=3),
    "has no place": lambda: llama(num_hidden_layers=1),
    "not stored as F32": lambda: c.checkpoint_files(c.config_of("llama"), c.tensors_of("llama"), "I32"),
    "output_norm.weight has a weight that is not finite": lambda: llama(
        c.tensors_of("llama") | {"model.norm.weight": np.full(c.WIDTH, np.nan, np.float32)}
    ),
    "splits words unlike": lambda: llama() | {"tokenizer.json": c.TOKENIZER | {"pre_tokenizer": None}},
    "its normalizer": lambda: llama() | {"tokenizer.json": c.TOKENIZER | {"normalizer": {"type": "Lowercase"}}},
    "past the vocab_size": lambda: (
        llama() | {"tokenizer.json": c.TOKENIZER | {"added_tokens": [{"id": 99, "content": "x"}]}}
    ),
}


@pytest.mark.parametrize("message", BAD_FOLDERS)
def test_bad_folder_is_refused_and_loses_nothing(quantize, tmp_path, message):
    (tmp_path / "out.gguf").write_text("old")
    result = quantize(BAD_FOLDERS[message]())
    assert result.returncode == 1
    assert message in result.stderr and result.stderr.count("keepquant: ") == 1
    assert [path.read_text() for path in tmp_path.glob("out*")] == ["old"]


def test_unknown_mix_lists_the_choices(quantize):
    result = quantize(llama(), "IQ2_XXS")
    assert result.returncode == 2 and "Q4_K_M" in result.stderr


def test_no_room_leaves_no_file(quantize, tmp_path):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10000, 10000))

    result = quantize(llama(), preexec_fn=limit_files)
    assert result.returncode == 1 and "cannot write" in result.stderr
    assert not list(tmp_path.glob("out*"))
