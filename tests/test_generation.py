"""Speculation and the timeline through the program, and the MTP block on weights whose right drafts are known."""

import re
import shutil

import numpy as np
import pytest
from support.program import HYBRID

import gguf

WIDTH = 256


def counting_model(program, source, offset):
    """A model that follows byte n with n + 1. Its MTP block sees only the `source` half of its input, and its drafts
    are right if `offset` is 0. Every norm has signs of its own, so that none can be left out or swapped."""
    path = shutil.copy(program.synth(f"{HYBRID} --mtp 1 --tied 0 --mix F32 --width {WIDTH}"), program.new_path())
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors}
    for name, data in tensors.items():
        if name.endswith(("ffn_down.weight", "ssm_out.weight", "output.weight", "embd.weight", "eh_proj.weight")):
            data[:] = 0
    final, embedded, hidden = np.random.default_rng(1).choice([-3.0, 3.0], (3, WIDTH))
    same = np.eye(WIDTH)
    tensors["token_embd.weight"][:WIDTH] = same
    tensors["output_norm.weight"][:] = tensors["blk.2.nextn.shared_head_norm.weight"][:] = final
    tensors["output.weight"][:WIDTH] = np.roll(same, 1, axis=0) * final
    tensors["blk.2.nextn.enorm.weight"][:] = embedded
    tensors["blk.2.nextn.hnorm.weight"][:] = hidden
    halves = tensors["blk.2.nextn.eh_proj.weight"]
    if source == "embedding":
        halves[:, :WIDTH] = np.roll(same, offset, axis=0) * embedded
    else:
        halves[:, WIDTH:] = np.roll(same, 1 + offset, axis=0) * final * hidden
    halves.flush()
    return path


@pytest.mark.parametrize("source", ["embedding", "hidden"])
@pytest.mark.parametrize("offset, accepted", [(0, "18 of 18"), (1, "0 of 66")])
def test_the_mtp_block_joins_a_hidden_state_and_the_next_token(program, source, offset, accepted):
    model = counting_model(program, source, offset)
    result = program.run("run", "-m", model, "-p", "xya", "-n", 25, "--temp", 0, "--drafts", 3)
    assert result.stdout == b"bcdefghijklmnopqrstuvwxyz\n"
    assert f" {accepted} drafts accepted" in result.stderr.decode()


@pytest.mark.parametrize("options", ["", "--mtp 1", "--mtp 2"])
@pytest.mark.parametrize("flags", [("--temp", 0), ("--seed", 3), ("--seed", 3, "--expand")])
def test_speculation_changes_no_text(program, options, flags):
    command = ("run", "-m", program.synth(f"{HYBRID} {options}".strip()), "-p", "a b a b a", "-n", 40, *flags)
    plain = program.output(*command, "--no-speculation")
    assert program.output(*command) == program.output(*command, "--drafts", 4) == plain


def test_a_broken_mtp_block_is_left_out(program):
    broken = program.edited(program.synth(f"{HYBRID} --mtp 1"), lambda _, tensors: tensors.pop("blk.2.attn_k.weight"))
    report = program.json("inspect", "-m", broken, "--json")
    assert (report["mtp"], report["fits"]) == ("skipped", True)


def test_inspect_counts_the_mtp_block_and_checkpoints(program):
    def inspect(*flags):
        return program.json("inspect", "-m", program.synth(f"{HYBRID} --mtp 1"), "--json", *flags)

    loaded, plain = inspect(), inspect("--no-speculation")
    block = [tensor for tensor in loaded["tensors"] if tensor["name"].startswith("blk.2.")]
    assert loaded["mtp"] == "loaded" and all(t["resident_bytes"] == t["file_bytes"] for t in block)
    assert 0 <= loaded["weight_bytes"] - plain["weight_bytes"] - sum(t["file_bytes"] for t in block) < 8192
    assert loaded["cache_bytes"] == 2 * plain["cache_bytes"]
    assert (loaded["checkpoints"], inspect("--parallel", 2)["checkpoints"]) == (0, 8)
    assert inspect("--checkpoints", 3)["total_bytes"] == loaded["total_bytes"] + 3 * loaded["state_bytes"]


def test_bench_imposes_an_acceptance(program):
    model = program.synth(f"{HYBRID} --mtp 1")
    command = ("bench", "-m", model, "-n", 24, "-r", 1, "-d", 5, "-npl", 2, "--acceptance", "0,100", "--drafts", 3)
    none, every = program.json(*command, "-o", "json")
    assert (none["imposed_acceptance"], none["drafter"], none["accepted"]) == (0, "MTP", 0)
    assert every["accepted"] == every["drafted"] == 36
    assert "imposed acceptance" in program.output(*command)


def test_the_timeline_has_every_op_and_the_worst_gap_first(program):
    model = program.synth("qwen35moe --layers 2 --attention-interval 2")
    rows = program.json("bench", "-m", model, "--timeline", "-p", 8, "-n", 1, "-d", 4, "-r", 3, "-o", "json")
    ops = len(re.findall(r"^\w+ +v\d", program.output("inspect", "-m", model, "--ops"), re.M))
    for test in ("pp8 @ d4", "tg1 @ d4"):
        step = [row for row in rows if row["test"] == test]
        gaps = [row["seconds"] - row["floor_seconds"] for row in step]
        assert sum(row["count"] for row in step) == ops and len(step) < ops
        assert gaps == sorted(gaps, reverse=True)
        assert all(row["seconds"] > 0 and row["floor_seconds"] > 0 for row in step)
