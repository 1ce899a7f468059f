"""keepquant-synth's files, read back with llama.cpp's gguf package."""

import subprocess
from collections import Counter

import numpy as np
import pytest
from support.checkpoints import floats_of, read_gguf


@pytest.fixture
def synth(build, tmp_path):
    def run(preset, options="", check=True):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        command = [build / "keepquant-synth", preset, path, *options.split()]
        result = subprocess.run(command, capture_output=True, text=True, check=check)
        return path if check else result

    return run


def bytes_by_name(*paths):
    return {name: tensor.data.tobytes() for path in paths for name, tensor in read_gguf(path)[1].items()}


def test_the_seed_alone_decides_the_bytes(synth):
    large = "--ffn 8192 --width 1024 --layers 1"
    first = synth("llama", f"{large} --threads 1").read_bytes()
    assert synth("llama", f"{large} --threads 3").read_bytes() == first
    assert synth("llama", f"{large} --seed 2").read_bytes()[-1000:] != first[-1000:]


def test_shards_and_mtp_keep_the_trunk(synth, tmp_path):
    trunk = bytes_by_name(synth("qwen35"))
    synth("qwen35", "--shards 3")
    assert bytes_by_name(*tmp_path.glob("*-of-00003.gguf")) == trunk
    declared, present = synth("qwen35", "--mtp 2"), synth("qwen35", "--mtp 1")
    assert read_gguf(declared)[0]["qwen35.block_count"] == read_gguf(present)[0]["qwen35.block_count"] == 5
    assert bytes_by_name(declared) == trunk
    assert trunk.items() < bytes_by_name(present).items()


@pytest.mark.parametrize(
    "preset, options, published",
    [
        ("qwen35", "--layers 64", "Q4_K 439, Q6_K 67, F32 360"),
        (
            "qwen35",
            "--layers 64 --mix UD-Q4_K_M",
            "Q5_K 131, IQ4_XS 117, Q8_0 106, Q4_K 104, Q6_K 30, Q3_K 7, IQ4_NL 7, IQ3_S 4, F32 360",
        ),
        (
            "qwen35",
            "--layers 64 --mix UD-Q2_K_XL",
            "IQ3_XXS 112, Q8_0 98, IQ2_S 67, IQ3_S 57, IQ2_XXS 48, IQ2_XS 34, Q4_K 21, IQ1_S 20, IQ4_XS 19, Q2_K 16, "
            "Q6_K 6, Q3_K 5, Q5_K 2, IQ1_M 1, F32 360",
        ),
        ("qwen35moe", "--layers 40 --mix IQ4_XS --experts 2", "IQ4_XS 391, Q5_K 51, Q6_K 1, F32 310"),
    ],
)
def test_mixes_have_the_published_counts(synth, preset, options, published):
    tensors = read_gguf(synth(preset, f"{options} --mtp 1 --tied 0 --ffn 256 --state-size 64"))[1]
    expected = {name: int(count) for name, count in map(str.split, published.split(","))}
    assert Counter(tensor.tensor_type.name for tensor in tensors.values()) == expected


def test_tiled_rows_are_distinct_and_scaled(synth):
    tensors = read_gguf(synth("llama", "--width 512 --ffn 8000 --layers 1 --mix Q4_K --head Q5_0"))[1]
    assert tensors["output.weight"].tensor_type.name == "Q5_0"
    rows = np.concatenate([tensors[f"blk.0.ffn_{part}.weight"].data for part in ("gate", "up")])
    assert len({row.tobytes() for row in rows}) == len(rows)
    assert floats_of(tensors["blk.0.ffn_up.weight"]).std() * 512**0.5 == pytest.approx(1, rel=0.2)


def test_every_merge_joins_earlier_tokens(synth):
    metadata = read_gguf(synth("qwen2", "--vocabulary 2000"))[0]
    ids = {token: i for i, token in enumerate(metadata["tokenizer.ggml.tokens"])}
    assert (len(ids), ids["Ġ"], ids["Ċ"], ids["a"]) == (2000, ord(" "), ord("\n"), ord("a"))
    assert len(metadata["tokenizer.ggml.merges"]) == 2000 - 256 - 5
    for left, right in map(str.split, metadata["tokenizer.ggml.merges"]):
        assert max(ids[left], ids[right]) < ids[left + right]


@pytest.mark.parametrize(
    "preset, options, message",
    [
        ("gpt2", "", "no preset gpt2"),
        ("llama", "--mix Q9", "no mix or format Q9"),
        ("llama", "--layers", "needs a value"),
        ("llama", "--layers -1", "whole number"),
        ("llama", "--experts 4", "do not fit"),
        ("llama", "--vocabulary 100", "at least 262"),
        ("qwen35", "--value-heads 3", "multiple of 2"),
    ],
)
def test_wrong_usage(synth, tmp_path, preset, options, message):
    result = synth(preset, options, check=False)
    assert result.returncode == 2 and message in result.stderr
    assert not list(tmp_path.iterdir())
