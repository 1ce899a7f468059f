"""Token ids against Hugging Face's tokenizers, SentencePiece, and llama.cpp's recorded cases.

KEEPQUANT_TOKENIZER names SmolLM2's tokenizer.json, and KEEPQUANT_VOCABULARIES the models/ folder of llama.cpp's source.
"""

import io
import json
import random
import subprocess
import unicodedata
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest

import gguf

CONTROL, USER_DEFINED = ["<|im_start|>", "<|im_end|>"], ["<think>", "</think>", "<think>!"]
WORDS = "the The ing 's 'S 'ſ 't 're 'VE 'm 'll 'Ll 'd 23 456 ... -- <| |> 👩\u200d💻"
LETTERS = "aenstSéßİǅяλ中文の한\u1100\u1161\u11a8\u11a7क\u0958ก\u212b\ufb01"
MARKS = "\u0301\u0323\u0308\u0344\u093f\u094d\u0e31\ufe0f"
SPACES = "    \t\r\n\n\v\f\x85\xa0\u2003\u2028\u3000"
OTHERS = "01½Ⅷ٣'.,!_▁🦩\0\x04\x1c\x7f\xad\u180e\u200b\ufeff"
PIECES = [*WORDS.split(), *LETTERS, *MARKS, *SPACES, *OTHERS, "  ", "\r\n", "\n\n"]

# The patterns of the models' own tokenizer.json files.
QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35 = QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


def byte_level(use_regex):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}


def split(pattern):
    return [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
        byte_level(False),
    ]


PRE_TOKENIZERS = {
    "qwen35": split(QWEN35),
    "qwen2": split(QWEN2),
    "llama-bpe": split(LLAMA3),
    "smollm": [{"type": "Digits", "individual_digits": True}, byte_level(True)],
    "gpt-2": [byte_level(True)],
}


def random_text(seed, count, extra=()):
    return "".join(random.Random(seed).choices([*PIECES, *extra], k=count))


TEXT = Path(__file__).read_text(encoding="utf-8") + random_text(1, 60_000, CONTROL + USER_DEFINED)


def write_vocabulary(path, model, tokens, kinds, **values):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in {"model": model, "tokens": tokens, "token_type": kinds, "add_bos_token": False, **values}.items():
        writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def our_ids(build, vocabulary, text):
    command = [build / "keepquant", "tokenize", "-m", vocabulary, "-bf", "/dev/stdin"]
    return json.loads(subprocess.check_output(command, input=text.encode()))


def their_ids(description, text):
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_str(json.dumps(description))
    compiled = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1.0 on
    return list(compiled.encode(text, add_special_tokens=False).ids)


def describe(tokens, kinds, merges, normalizer=None, pre_tokenizer=None, **model):
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": index, "content": token, "special": kind != gguf.TokenType.USER_DEFINED, **plain}
        for index, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if kind in (gguf.TokenType.UNKNOWN, gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
    ]
    model |= {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges}
    parts = {"added_tokens": added, "normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "model": model}
    return {"version": "1.0", **parts}


def describe_byte_level(name, tokens, kinds, merges):
    normalizer = {"type": "NFC"} if name.startswith("qwen") else None
    steps = {"type": "Sequence", "pretokenizers": PRE_TOKENIZERS[name]}
    return describe(tokens, kinds, merges, normalizer, steps, ignore_merges=name == "llama-bpe")


@pytest.fixture(scope="module")
def trained():
    """Merges learnt across word boundaries, so that a boundary in the wrong place changes the ids."""
    alphabet = gguf.vocab.bytes_to_unicode()
    symbols, merges = [alphabet[byte] for byte in random_text(2, 8000).encode()], []
    for _ in range(40):
        pairs = {pair for pair, _ in Counter(pairwise(symbols)).most_common(40)}
        merges += sorted(pairs - set(merges))
        joined = []
        for symbol in symbols:
            joined.append(joined.pop() + symbol if joined and (joined[-1], symbol) in pairs else symbol)
        symbols = joined
    tokens = list(dict.fromkeys([*alphabet.values(), *map("".join, merges), "456", "Ġthe"]))
    kinds = [1] * len(tokens) + [3] * len(CONTROL) + [4] * len(USER_DEFINED)
    return tokens + CONTROL + USER_DEFINED, kinds, [" ".join(pair) for pair in merges]


@pytest.fixture(scope="module")
def smollm2(path_from):
    description = json.loads(path_from("KEEPQUANT_TOKENIZER").read_text(encoding="utf-8"))
    vocabulary, added = description["model"]["vocab"], {token["content"] for token in description["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    return tokens, [3 if token in added else 1 for token in tokens], description["model"]["merges"], description


@pytest.mark.parametrize("source", ["trained", "smollm2"])
@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_byte_level_gives_the_ids_of_tokenizers(build, tmp_path, request, source, name):
    tokens, kinds, merges, *published = request.getfixturevalue(source)
    description = published[0] if published and name == "smollm" else describe_byte_level(name, tokens, kinds, merges)
    vocabulary = write_vocabulary(tmp_path / "bpe.gguf", "gpt2", tokens, kinds, pre=name, merges=merges)
    assert our_ids(build, vocabulary, TEXT) == their_ids(description, TEXT)


@pytest.fixture(scope="module", params=[True, False], ids=["bytes", "unknown"])
def sentencepiece(request, tmp_path_factory):
    """A model trained with Llama 2's settings, its tokens, their kinds, and the same as a GGUF file."""
    library, model = pytest.importorskip("sentencepiece"), io.BytesIO()
    library.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT[:20_000].splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=900,
        character_coverage=0.98,
        byte_fallback=request.param,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    processor = library.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(len(processor))
    tokens, scores = [processor.id_to_piece(i) for i in ids], [processor.get_score(i) for i in ids]
    kinds = [2, 3, 3] + [6 if processor.is_byte(i) else 1 for i in ids[3:]]
    path = write_vocabulary(tmp_path_factory.mktemp("spm") / "spm.gguf", "llama", tokens, kinds, scores=scores)
    return processor, tokens, kinds, path


def test_sentencepiece_gives_the_ids_of_its_own_library(build, sentencepiece):
    processor, _, _, path = sentencepiece
    text = TEXT.replace("<unk>", "")  # the library parses no control tokens, and the program does
    assert our_ids(build, path, text) == processor.encode(text)


def test_sentencepiece_gives_the_ids_of_tokenizers(build, sentencepiece):
    _, tokens, kinds, path = sentencepiece
    known = set(tokens)
    merges = [[t[:cut], t[cut:]] for t in tokens for cut in range(1, len(t)) if {t[:cut], t[cut:]} <= known]
    steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    settings = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": "<0x00>" in known}
    description = describe(tokens, kinds, merges, {"type": "Sequence", "normalizers": steps}, **settings)
    text = random_text(3, 30_000, tokens[1:3])
    assert our_ids(build, path, text) == their_ids(description, text)


@pytest.mark.parametrize(
    "name, start", [("gpt-2", []), ("qwen2", []), ("qwen35", []), ("llama-bpe", [128000]), ("llama-spm", [1])]
)
def test_real_vocabularies_give_the_ids_that_llama_cpp_records(build, path_from, name, start):
    path = path_from("KEEPQUANT_VOCABULARIES") / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in zip(texts, lines, strict=True):
        if unicodedata.is_normalized("NFC", text):  # llama.cpp does not normalize
            assert our_ids(build, path, text) == start + [int(word) for word in line.split()]
