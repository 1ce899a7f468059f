"""Files in each published form give the plain file's logits, and faulty ones give one clear message."""

import struct
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import read_gguf
from support.program import IDS, write_gguf

import gguf

F32, F16 = gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.F16
HYBRID = "qwen35 --layers 2 --attention-interval 2 --mix Q5_K"


def fuse(tensors, layer, fused, parts, axis=0):
    kinds, arrays = zip(*(tensors.pop(f"blk.{layer}.{part}") for part in parts), strict=True)
    assert len(set(kinds)) == 1
    tensors[f"blk.{layer}.{fused}"] = (kinds[0], np.concatenate(arrays, axis))


def fused_attention(keys, tensors):
    for suffix in ("weight", "bias"):
        fuse(tensors, 1, f"attn_qkv.{suffix}", [f"attn_{letter}.{suffix}" for letter in "qkv"])


def fused_mixers(keys, tensors):
    fuse(tensors, 0, "attn_qkv_gate.weight", ["attn_qkv.weight", "attn_gate.weight"])
    fuse(tensors, 0, "ssm_beta_alpha.weight", ["ssm_beta.weight", "ssm_alpha.weight"])
    fuse(tensors, 1, "attn_qkv.weight", [f"attn_{letter}.weight" for letter in "qkv"])


def fused_experts(keys, tensors):
    fuse(tensors, 0, "ffn_gate_up_exps.weight", ["ffn_gate_exps.weight", "ffn_up_exps.weight"], axis=1)


def explicit_head(keys, tensors):
    tensors["output.weight"] = tensors["token_embd.weight"]


def flagged_layers(keys, tensors):
    keys |= {"qwen35.attention.recurrent_layers": [True, False], "qwen35.full_attention_interval": 7}


def ollama_dialect(keys, tensors):
    keys |= {"qwen35.attention.head_count_kv": [0, 2], "qwen35.ssm.v_head_reordered": True}
    keys["qwen35.rope.dimension_sections"] = [3, 3, 2]
    tensors["blk.0.ssm_dt"] = tensors.pop("blk.0.ssm_dt.bias")
    tensors["v.blk.0.attn_q.weight"] = tensors["mtp.fc.weight"] = (F32, np.ones((4, 4), np.float32))


def per_layer_sizes(keys, tensors):
    for key in ("attention.head_count", "attention.head_count_kv", "feed_forward_length"):
        keys[f"llama.{key}"] = [keys[f"llama.{key}"]] * 2


def scaling_turned_off(keys, tensors):
    keys |= {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0}


@pytest.mark.parametrize("flags", [(), ("--expand",)], ids=["quantized", "expanded"])
@pytest.mark.parametrize(
    "preset, edit",
    [
        ("qwen2 --mix Q4_K", fused_attention),
        (HYBRID, fused_mixers),
        ("qwen3moe --layers 1", fused_experts),
        (HYBRID, explicit_head),
        (HYBRID, flagged_layers),
        (HYBRID, ollama_dialect),
        ("llama", per_layer_sizes),
        ("llama", scaling_turned_off),
    ],
)
def test_another_form_of_one_model(program, preset, edit, flags):
    plain = program.synth(preset)
    assert program.logits(program.edited(plain, edit), *flags).tobytes() == program.logits(plain, *flags).tobytes()


@pytest.mark.parametrize("options, mtp", [("--mtp 1", "skipped"), ("--mtp 2", "unavailable"), ("--shards 3", "none")])
def test_mtp_blocks_and_shards(program, options, mtp):
    plain, other = program.synth(HYBRID), program.synth(f"{HYBRID} {options}")
    assert program.logits(other).tobytes() == program.logits(plain).tobytes()
    report = program.json("inspect", "-m", other, "--json", "--no-speculation")
    assert (report["mtp"], report["layers"]) == (mtp, 2)
    assert report["weight_bytes"] == program.json("inspect", "-m", plain, "--json")["weight_bytes"]


def relaid(program, model, version=3, alignment=32, step=1, integer="I", hole=0):
    """A copy in another layout. With a `step` of -1 the tensors lie in reverse, and they all follow `hole` bytes."""

    def text(string):
        return struct.pack("<Q", len(string.encode())) + string.encode()

    def value(item):
        if isinstance(item, str):
            return struct.pack("<I", 8) + text(item)
        if isinstance(item, list):
            elements = [value(element) for element in item]
            return struct.pack("<I4sQ", 9, elements[0], len(item)) + b"".join(element[4:] for element in elements)
        code = integer if isinstance(item, int) else "d"
        return struct.pack(f"<I{code}", "BbHhIif?--Qqd".index(code), item)

    keys, tensors = read_gguf(model)
    keys = {key: item for key, item in keys.items() if not key.startswith(("GGUF.", "tokenizer."))}
    keys["general.alignment"] = alignment
    offsets, end = {}, hole
    for name in list(tensors)[::step]:
        offsets[name] = end + -end % alignment
        end = offsets[name] + int(tensors[name].n_bytes)
    header = struct.pack("<4sIQQ", b"GGUF", version, len(tensors), len(keys))
    header += b"".join(text(key) + value(item) for key, item in keys.items())
    for name, tensor in sorted(tensors.items()):
        rank = len(tensor.shape)
        header += text(name) + struct.pack(f"<I{rank}QIQ", rank, *tensor.shape, tensor.tensor_type, offsets[name])
    path = program.new_path()
    with path.open("wb") as file:
        file.write(header)
        for name, tensor in tensors.items():
            file.seek(len(header) + -len(header) % alignment + offsets[name])
            file.write(tensor.data.tobytes())
    return path


@pytest.mark.parametrize(
    "layout",
    [
        {"version": 2},
        {"alignment": 1, "hole": 1},
        {"alignment": 24, "step": -1},
        {"alignment": 4096},
        {"hole": 5 << 30},
        *({"integer": code} for code in "HhiQq"),
    ],
    ids=str,
)
def test_another_layout_of_one_file(program, layout):
    plain = program.synth(HYBRID)
    assert program.logits(relaid(program, plain, **layout)).tobytes() == program.logits(plain).tobytes()


def test_a_split_model_opens_from_any_shard_and_names_a_missing_one(program):
    first, expected = program.synth(f"{HYBRID} --shards 4"), program.logits(program.synth(HYBRID)).tobytes()
    shards = [first.replace("00001-of", f"{number:05}-of") for number in (2, 3, 4)]
    assert all(program.logits(shard).tobytes() == expected for shard in shards)
    Path(shards[1]).unlink()
    assert f"{shards[1]} is missing; download all 4" in program.failure("logits", "-m", shards[2], "--ids", IDS)


def test_vision_tensors_are_skipped_with_a_notice(program):
    plain = program.synth(HYBRID)
    runs = [
        program.run("logits", "-m", model, "--ids", IDS)
        for model in (plain, program.edited(plain, adding("v.patch_embd.weight")))
    ]
    assert runs[0].stdout == runs[1].stdout != b""
    assert [b"vision tensors are skipped" in run.stderr for run in runs] == [False, True]


def test_a_tied_table_is_resident_once(program):
    tied = program.json("inspect", "-m", program.synth(HYBRID), "--json")
    untied = program.json("inspect", "-m", program.edited(program.synth(HYBRID), explicit_head), "--json")
    (table,) = (tensor for tensor in tied["tensors"] if tensor["role"] == "tied")
    assert untied["weight_bytes"] - tied["weight_bytes"] == table["resident_bytes"] == table["file_bytes"]


@pytest.mark.parametrize("kind", [F16, gguf.GGMLQuantizationType.BF16, gguf.GGMLQuantizationType.Q8_0])
def test_vectors_in_any_format(program, kind):
    def store(as_floats):
        def edit(keys, tensors):
            for name in [name for name, (_, data) in tensors.items() if data.ndim == 1]:
                blocks = gguf.quantize(tensors[name][1], kind)
                tensors[name] = (F32, gguf.dequantize(blocks, kind)) if as_floats else (kind, blocks)

        return program.logits(program.edited(program.synth("qwen2"), edit)).tobytes()

    assert store(as_floats=False) == store(as_floats=True)


def test_linear_scaling_divides_every_angle(program):
    def scale(keys, tensors):
        keys |= {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}

    def divide(keys, tensors):
        tensors["rope_freqs.weight"] = (F32, np.full(32, 4, np.float32))

    plain = program.synth("llama")
    scaled = program.logits(program.edited(plain, scale))
    assert scaled.tobytes() == program.logits(program.edited(plain, divide)).tobytes()
    assert not np.array_equal(scaled, program.logits(plain))


def test_llama_with_equal_experts_is_the_dense_model(program):
    def to_experts(keys, tensors):
        keys |= {"llama.expert_count": 3, "llama.expert_used_count": 2}
        tensors["blk.0.ffn_gate_inp.weight"] = (F32, np.random.default_rng(0).normal(0, 0.1, (3, 256)).astype("f4"))
        for part in ("gate", "up", "down"):
            kind, data = tensors.pop(f"blk.0.ffn_{part}.weight")
            tensors[f"blk.0.ffn_{part}_exps.weight"] = (kind, np.stack([data] * 3))

    dense = program.synth("llama --layers 1 --mix F32 --head F32")
    np.testing.assert_allclose(program.logits(program.edited(dense, to_experts)), program.logits(dense), atol=1e-4)


def setting(key, value):
    return lambda keys, tensors: keys.update({key: value})


def without(name):
    return lambda keys, tensors: (keys if name in keys else tensors).pop(name)


def adding(name):
    return lambda keys, tensors: tensors.update({name: (F32, np.ones(512, np.float32))})


def poisoning(name, value):
    def edit(keys, tensors):
        tensors[name][1].reshape(-1).view(np.uint8)[: value.nbytes] = np.frombuffer(value.tobytes(), np.uint8)

    return edit


@pytest.mark.parametrize(
    "edit, message",
    [
        (setting("general.architecture", "gemma9"), "unknown architecture 'gemma9'; this build runs llama"),
        (setting("general.architecture", "a\x1b[2J"), "unknown architecture 'a';"),
        (setting("general.architecture", "clip"), "is a vision projector (mmproj), not a model; open"),
        (without("blk.1.attn_k.weight"), "tensor blk.1.attn_k.weight is missing; the file is faulty: download"),
        (without("token_embd.weight"), "tensor token_embd.weight is missing"),
        (without("qwen35.embedding_length"), "the key qwen35.embedding_length is missing"),
        (
            setting("qwen35.feed_forward_length", 768),
            "blk.0.ffn_up.weight has shape [256, 512], but the metadata calls",
        ),
        (setting("qwen35.attention.head_count", 0), "qwen35.attention.head_count is 0"),
        (setting("qwen35.attention.head_count_kv", 0), "qwen35.attention.head_count_kv is 0"),
        (setting("qwen35.attention.head_count_kv", 3), "not a multiple of its 3 key heads"),
        (setting("qwen35.attention.head_count_kv", [0]), "qwen35.attention.head_count_kv"),
        (setting("qwen35.attention.head_count", 1 << 24), "more than the limit"),
        (setting("qwen35.ssm.group_count", 0), "qwen35.ssm.group_count is 0"),
        (setting("qwen35.ssm.conv_kernel", 5), "only 4 is supported"),
        (setting("qwen35.ssm.v_head_reordered", False), "Hugging Face's order, not llama.cpp's; use another file"),
        (setting("qwen35.block_count", 1 << 20), "1 to 1024 layers"),
        (setting("qwen35.block_count", 1), "has no place in a qwen35 model of 1 layers"),
        (setting("qwen35.block_count", "two"), "qwen35.block_count"),
        (setting("qwen35.nextn_predict_layers", 2), "with 2 MTP blocks"),
        (setting("qwen35.rope.dimension_count", 66), "at most the head size, 64"),
        (setting("qwen35.rope.scaling.type", "longrope"), "RoPE scaling 'longrope' is not supported"),
        (setting("qwen35.attention.layer_norm_rms_epsilon", float("nan")), "must be finite"),
        (adding("blk.0.ffn_down.scale"), "tensor blk.0.ffn_down.scale has no place"),
        (adding("blk.0.ffn_up.bias"), "ffn_up.bias, which no kernel adds"),
        (poisoning("blk.1.ffn_up.weight", np.float16("nan")), "tensor blk.1.ffn_up.weight (Q5_K) holds a scale"),
        (poisoning("blk.1.attn_k.weight", np.float16("inf")), "tensor blk.1.attn_k.weight (Q5_K) holds a scale"),
        (poisoning("blk.0.attn_qkv.weight", np.float16("nan")), "tensor blk.0.attn_qkv.weight (Q5_K) holds a scale"),
        (poisoning("blk.0.ssm_norm.weight", np.float32("nan")), "tensor blk.0.ssm_norm.weight (F32) holds a value"),
    ],
)
def test_a_faulty_model(program, edit, message):
    assert message in program.failure("logits", "-m", program.edited(program.synth(HYBRID), edit), "--ids", IDS)


def test_a_bad_scale_is_named_by_every_command_that_generates(program):
    """`run` leaves its weights in the file at first, so it finds them in another way."""
    edit = poisoning("blk.1.ffn_up.weight", np.float16("nan"))
    model = program.edited(program.synth(HYBRID), edit, tokenizer=True)
    for command in ("run", "chat"):
        assert "tensor blk.1.ffn_up.weight (Q5_K) holds a scale" in program.failure(command, "-m", model, "-p", "a")


@pytest.mark.parametrize("type_id, name", [(200, "type 200"), (15, "Q8_K")])
def test_types_without_a_kernel(program, type_id, name):
    data = bytearray(Path(program.synth("llama --mix F32")).read_bytes())
    for tensor, dimensions in ((b"blk.0.attn_q.weight", 2), (b"blk.1.ffn_up.weight", 2), (b"output_norm.weight", 1)):
        struct.pack_into("<I", data, data.index(tensor) + len(tensor) + 4 + 8 * dimensions, type_id)
    path = program.new_path()
    path.write_bytes(data)
    for flags in ((), ("--expand",)):
        message = program.failure("logits", "-m", path, "--ids", IDS, "--device", "cpu", *flags)
        assert f"{name}: blk.0.attn_q.weight blk.1.ffn_up.weight output_norm.weight\n" in message
        assert "device cpu:" in message and "--expand" not in message
    inspected = program.run("inspect", "-m", path)
    assert (inspected.returncode, inspected.stdout.count(b" refused ")) == (1, 3)


@pytest.mark.parametrize("kind, message", [("adapter", "is a LoRA adapter"), ("imatrix", "is an importance matrix")])
def test_files_published_beside_a_model(program, kind, message):
    writer = gguf.GGUFWriter(path := program.new_path(), "llama")
    writer.add_type(kind)
    write_gguf(writer)
    assert message in program.failure("logits", "-m", path, "--ids", IDS)


def test_files_that_are_no_model(program):
    whole, path = Path(program.synth("llama")).read_bytes(), program.new_path()
    assert "No such file" in program.failure("run", "-m", path.with_name("absent.gguf"), "-p", "a")
    for contents in (b"", b"<!DOCTYPE html><html></html>", whole[:100], whole[:-1]):
        path.write_bytes(contents)
        assert str(path) in program.failure("run", "-m", path, "-p", "a")
