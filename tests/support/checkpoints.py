"""Tiny random models in Hugging Face's layout, written with numpy alone, and a way to read GGUF files back."""

import json
import struct

import numpy as np

import gguf

WIDTH, FFN, HEAD, HEADS, KV_HEADS, VOCABULARY = 256, 96, 16, 4, 2, 48
KEY_HEADS, VALUE_HEADS, STATE, EXPERTS = 2, 6, 16, 3

TOKENIZER = {
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
    "added_tokens": [
        {"id": 4, "content": "<|end|>", "special": True},
        {"id": 5, "content": "<think>", "special": False},
    ],
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "Ġ": 2, "ab": 3}, "merges": [["a", "b"]]},
}


def config_of(model_type):
    config = {
        "model_type": model_type,
        "num_hidden_layers": 2,
        "hidden_size": WIDTH,
        "intermediate_size": FFN,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 512,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD,
        "rms_norm_eps": 1e-5,
        "rope_theta": 50000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
    }
    if "moe" in model_type:
        config |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": FFN}
        config |= {"norm_topk_prob": True, "shared_expert_intermediate_size": FFN}
    if "3_5" in model_type:
        config |= {"linear_num_key_heads": KEY_HEADS, "linear_num_value_heads": VALUE_HEADS}
        config |= {"linear_key_head_dim": STATE, "linear_value_head_dim": STATE, "linear_conv_kernel_dim": 4}
        config["layer_types"] = ["linear_attention", "full_attention"]
    return config


def mixer_shapes(model_type, recurrent):
    values, channels = VALUE_HEADS * STATE, (2 * KEY_HEADS + VALUE_HEADS) * STATE
    if recurrent:
        return {
            "linear_attn.in_proj_qkv.weight": (channels, WIDTH),
            "linear_attn.in_proj_z.weight": (values, WIDTH),
            "linear_attn.in_proj_a.weight": (VALUE_HEADS, WIDTH),
            "linear_attn.in_proj_b.weight": (VALUE_HEADS, WIDTH),
            "linear_attn.conv1d.weight": (channels, 1, 4),
            "linear_attn.A_log": (VALUE_HEADS,),
            "linear_attn.dt_bias": (VALUE_HEADS,),
            "linear_attn.norm.weight": (STATE,),
            "linear_attn.out_proj.weight": (WIDTH, values),
        }
    shapes = {"self_attn.o_proj.weight": (WIDTH, HEADS * HEAD)}
    for letter, heads in zip("qkv", (HEADS * (1 + ("3_5" in model_type)), KV_HEADS, KV_HEADS), strict=True):
        shapes[f"self_attn.{letter}_proj.weight"] = (heads * HEAD, WIDTH)
        if "qwen3" not in model_type:
            shapes[f"self_attn.{letter}_proj.bias"] = (heads * HEAD,)
        elif letter != "v":
            shapes[f"self_attn.{letter}_norm.weight"] = (HEAD,)
    return shapes


def ffn_shapes(model_type):
    def dense(scope):
        shapes = {"gate": (FFN, WIDTH), "up": (FFN, WIDTH), "down": (WIDTH, FFN)}
        return {f"{scope}.{name}_proj.weight": shape for name, shape in shapes.items()}

    if "moe" not in model_type:
        return dense("mlp")
    shapes = {"mlp.gate.weight": (EXPERTS, WIDTH)}
    if "3_5" not in model_type:
        return shapes | {name: shape for e in range(EXPERTS) for name, shape in dense(f"mlp.experts.{e}").items()}
    shapes |= {"mlp.experts.gate_up_proj": (EXPERTS, 2 * FFN, WIDTH), "mlp.experts.down_proj": (EXPERTS, WIDTH, FFN)}
    return shapes | dense("mlp.shared_expert") | {"mlp.shared_expert_gate.weight": (1, WIDTH)}


def tensors_of(model_type, mtp=False):
    """The values are multiples of 1/256 below 1/2, which every float type holds exactly."""
    shapes = {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "lm_head.weight": (VOCABULARY, WIDTH)}
    shapes["model.norm.weight"] = (WIDTH,)
    for scope in ["model.layers.0", "model.layers.1"] + mtp * ["mtp.layers.0"]:
        layer = mixer_shapes(model_type, "3_5" in model_type and scope == "model.layers.0") | ffn_shapes(model_type)
        layer |= {"input_layernorm.weight": (WIDTH,), "post_attention_layernorm.weight": (WIDTH,)}
        shapes |= {f"{scope}.{name}": shape for name, shape in layer.items()}
    if mtp:
        shapes["mtp.fc.weight"] = (WIDTH, 2 * WIDTH)
        shapes |= {f"mtp.{name}.weight": (WIDTH,) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
    random = np.random.default_rng(1)
    return {name: (random.integers(-127, 128, shape) / 256).astype(np.float32) for name, shape in shapes.items()}


def safetensors(tensors, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, tensor in tensors.items():
        stored = {"F16": tensor.astype("<f2"), "BF16": (tensor.view("<u4") >> 16).astype("<u2")}.get(dtype, tensor)
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [len(data), len(data) + stored.nbytes]}
        data += stored.tobytes()
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def checkpoint_files(config, tensors, dtype="BF16", shards=1):
    """The folder's files by name."""
    documents = {"config.json": config, "tokenizer.json": TOKENIZER}
    documents["tokenizer_config.json"] = {"eos_token": "<|end|>", "model_max_length": 10**30}
    names = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else None
    places = {tensor: names[i % shards] if names else "model.safetensors" for i, tensor in enumerate(tensors)}
    if names:
        documents["model.safetensors.index.json"] = {"weight_map": places}
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    for file in set(places.values()):
        files[file] = safetensors({name: tensor for name, tensor in tensors.items() if places[name] == file}, dtype)
    return files


def read_gguf(path):
    """The metadata and the tensors, by name."""
    reader = gguf.GGUFReader(path)
    return {key: field.contents() for key, field in reader.fields.items()}, {t.name: t for t in reader.tensors}


def floats_of(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)
