"""`-hf` against a mock hub. The models differ in vocabulary size, so one token's id tells which was opened."""

import functools
import json
import os
import pty
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import checkpoints
from support.mock_hub import REPOSITORY, MockHub, checksum

NAME = "model-Q4_K_M.gguf"


@pytest.fixture(scope="module")
def model(build, tmp_path_factory):
    @functools.cache
    def shards_of(last_id, shards=1):
        folder = tmp_path_factory.mktemp("model")
        options = ["--vocabulary", str(last_id + 1), "--shards", str(shards), "--mix", "Q8_0"]
        subprocess.run([build / "keepquant-synth", "qwen3", folder / "m.gguf", *options], check=True)
        contents = [path.read_bytes() for path in sorted(folder.iterdir())]
        return contents if shards > 1 else contents[0]

    return shards_of


@pytest.fixture
def hub(model):
    server = MockHub()
    server.files[NAME] = model(300)
    yield server
    server.close()


class User:
    def __init__(self, program, hub, home):
        self.command = [program, "tokenize", "-p", "</think>", "-hf"]
        self.environment = {"HOME": str(home), "HF_ENDPOINT": hub.url() + "/"}
        self.cache = home / ".cache/huggingface/hub"
        self.blobs = self.cache / "models--org--repo/blobs"

    def run(self, spec, stderr=subprocess.PIPE, **variables):
        environment = self.environment | variables
        options = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True, "timeout": 60}
        return subprocess.run([*self.command, spec], env=environment, **options)

    def opens(self, spec=REPOSITORY, **variables):
        result = self.run(spec, **variables)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)[-1]

    def fails(self, message, spec=REPOSITORY, **variables):
        result = self.run(spec, **variables)
        assert result.returncode == 1 and result.stderr.count("keepquant: ") == 1
        assert message in result.stderr


@pytest.fixture
def user(build, hub, tmp_path):
    return User(build / "keepquant", hub, tmp_path)


def cut_at(size):
    return lambda handler, data: handler.send_file(data, cut_at=size)


def answer(status, body=b"", headers=None):
    return lambda handler, _: handler.answer(status, body, headers)


def test_downloads_once_into_the_standard_layout(hub, user):
    assert user.opens() == 300
    folder, blob = user.blobs.parent, checksum(NAME, hub.files[NAME])
    assert (folder / "refs/main").read_text() == hub.commit
    assert os.readlink(folder / "snapshots" / hub.commit / NAME) == f"../../blobs/{blob}"
    assert os.listdir(user.blobs) == [blob]
    hub.requests.clear()
    assert user.opens() == user.opens(REPOSITORY + ":q4_k_m") == 300
    assert not hub.requests


@pytest.mark.parametrize(
    "variable, rest", [("HF_HOME", "hub"), ("HF_HUB_CACHE", ""), ("XDG_CACHE_HOME", "huggingface/hub")]
)
def test_the_cache_can_be_moved(user, tmp_path, variable, rest):
    assert user.opens(**{variable: "~/else where"}) == 300
    assert (tmp_path / "else where" / rest / "models--org--repo").is_dir() and not user.cache.exists()


def test_picks_by_quantization(hub, user, model):
    names = ["m-UD-Q4_K_M.gguf", "m.q4_k.gguf", "m-BF16.gguf", "big model #1-F16.gguf", "m-UD-Q2_K_XL.gguf"]
    hub.files |= {name: model(301 + i) for i, name in enumerate(names)}
    hub.files |= {"mmproj-F16.gguf": b"vision", "mtp-F16.gguf": b"draft"}
    wanted = {":UD-Q4_K_M": 301, "": 300, ":Q4_K": 302, ":bf16": 303, ":F16": 304, ":Q2_K_XL": 305, ":m-BF16.gguf": 303}
    assert {quant: user.opens(REPOSITORY + quant) for quant in wanted} == wanted
    user.fails("m-BF16.gguf, big model #1-F16.gguf, m-UD-Q2_K_XL.gguf\n", REPOSITORY + ":Q3_K_M")
    assert len(hub.downloads()) == 6


def test_gets_all_shards_and_replaces_damaged_ones(hub, user, model):
    hub.files = {f"Q8_0/m-0000{i + 1}-of-00003.gguf": data for i, data in enumerate(model(310, 3))}
    assert user.opens() == 310
    lost, cut, _ = user.blobs.iterdir()
    lost.unlink()
    os.truncate(cut, 1000)
    assert user.opens(REPOSITORY + ":Q8_0") == 310
    assert len(hub.downloads()) == 5
    hub.close()
    assert user.opens() == 310


def test_offline(hub, user, model):
    user.fails("HF_HUB_OFFLINE", HF_HUB_OFFLINE="1")
    assert not hub.requests
    assert user.opens() == 300
    hub.commit, hub.files["m-Q8_0.gguf"] = "d" * 40, model(301)
    assert user.opens(REPOSITORY + ":Q8_0") == 301
    assert user.opens(REPOSITORY + ":Q4_K_M", HF_HUB_OFFLINE="1") == 300
    assert user.opens(REPOSITORY + ":Q4_K_M") == 300
    assert len(hub.downloads()) == 2


def test_a_new_revision_comes_once_the_ref_is_deleted(hub, user, model):
    assert user.opens() == 300
    hub.commit, hub.files[NAME] = "d" * 40, model(301)
    assert user.opens() == 300
    (user.blobs.parent / "refs/main").unlink()
    assert user.opens() == 301


def test_resumes_within_a_run_and_across_runs(hub, user):
    hub.faults = [cut_at(1000), answer(503), cut_at(500), answer(403)]
    user.fails("will resume")
    assert [path.suffix for path in user.blobs.iterdir()] == [".incomplete"]
    assert not list(user.cache.rglob("*.gguf"))
    assert user.opens() == 300
    assert [request.range for request in hub.downloads()] == [None] + 2 * ["bytes=1000-"] + 2 * ["bytes=1500-"]


def test_server_that_ignores_ranges(hub, user):
    hub.faults = [cut_at(1000), answer(200, hub.files[NAME])]
    assert user.opens() == 300
    assert len(hub.downloads()) == 2


@pytest.mark.parametrize("size", [100, 10**7])
def test_bad_remains_of_an_earlier_run(hub, user, size):
    user.blobs.mkdir(parents=True)
    (user.blobs / f"{checksum(NAME, hub.files[NAME])}.incomplete").write_bytes(bytes(size))
    assert user.opens() == 300


@pytest.mark.parametrize("spoil", [lambda _: b"<!DOCTYPE html>", lambda d: d[:-1] + b"?", lambda d: d + b"more"])
def test_wrong_bytes_are_not_kept(hub, user, spoil):
    hub.faults = [answer(200, spoil(hub.files[NAME]))]
    user.fails("checksum")
    assert not list(user.blobs.iterdir())


def test_a_failed_write_is_reported_and_resumed(hub, user):
    """A limit on the size of files stands in for a full disk."""
    unlimited = user.command
    user.command = ["/bin/sh", "-c", 'trap "" XFSZ; ulimit -f 8; exec "$@"', "sh", *unlimited]
    user.fails("cannot write")
    user.command = unlimited
    assert user.opens() == 300
    assert hub.downloads()[-1].range


def test_concurrent_runs_share_one_download(hub, user):
    listed = threading.Semaphore(0)
    hub.edit_entry = lambda entry: listed.release() or entry

    def once_all_have_asked(handler, data):
        assert all(listed.acquire(timeout=30) for _ in range(3))
        handler.send_file(data)

    hub.faults = [once_all_have_asked]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(user.opens, 3 * [REPOSITORY])) == [300] * 3
    assert len(hub.downloads()) == 1


@pytest.mark.parametrize("saved", [False, True])
def test_the_token_goes_to_the_hub_alone(hub, user, saved):
    hub.token = "made-up"
    user.fails("HF_TOKEN")
    user.fails("not one line", HF_TOKEN="made-up\r\nX-Other: 1")
    user.cache.mkdir(parents=True, exist_ok=True)
    (user.cache.parent / "token").write_text("made-up\n" if saved else "stale")
    assert user.opens("org/renamed", HF_TOKEN="" if saved else "made-up\n") == 300
    assert [request.authorization for request in hub.downloads()] == [None]


def test_redirects_stay_on_http_and_end(hub, user, tmp_path):
    (tmp_path / "local").write_bytes(hub.files[NAME])
    hub.faults = [answer(302, headers={"Location": (tmp_path / "local").as_uri()})]
    user.fails("not safe to follow")
    hub.faults = 20 * [answer(302, headers={"Location": f"/{NAME}"})]
    user.fails("redirected more than")


@pytest.mark.parametrize("name", ["../../../../x-Q4_K_M.gguf", "a/../../x-Q4_K_M.gguf", "/x-Q4_K_M.gguf", "\33.gguf"])
def test_file_names_cannot_leave_the_cache(hub, user, tmp_path, name):
    hub.files = {name: hub.files[NAME]}
    user.fails("neither a GGUF model")
    assert not list(tmp_path.iterdir())


def test_commits_and_checksums_cannot_leave_the_cache(hub, user, tmp_path):
    hub.edit_entry = lambda entry: entry | {"lfs": {"oid": "../" + "a" * 61, "size": 1}}
    user.fails("no size and checksum")
    hub.commit = "../" + "a" * 37
    user.fails("did not answer as a Hugging Face hub")
    assert not list(tmp_path.iterdir())


def test_a_file_larger_than_the_disk_is_refused_at_once(hub, user):
    hub.edit_entry = lambda entry: entry | {"lfs": entry["lfs"] | {"size": 2**62}}
    user.fails("free some")
    assert not hub.downloads()


def test_bad_specs(hub, user):
    for spec in ("repo", "org/", "../repo", "org/a/b", "org/repo:", "org/repo:../x", "org/re po", "a--b/c"):
        user.fails("ORG/REPO", spec)
    assert not hub.requests
    user.fails("HTTP 404; check the name", "org/absent")


def test_a_terminal_gets_a_bar(user):
    screen, terminal = pty.openpty()
    assert user.run(REPOSITORY, stderr=terminal).returncode == 0
    os.close(terminal)
    shown = b""
    while b"\r\033[K" not in shown:
        shown += os.read(screen, 4096)
    os.close(screen)
    assert NAME.encode() in shown and b"-] " in shown


def test_safetensors_are_converted_once(hub, user):
    user.command[3] = "ab"
    hub.files = checkpoints.checkpoint_files(checkpoints.config_of("llama"), checkpoints.tensors_of("llama"), shards=2)
    hub.files["consolidated.safetensors"] = b"not needed"
    user.fails("choose Q4_K_M", REPOSITORY + ":IQ1_S")
    assert not hub.downloads()
    assert user.opens() == 3
    assert len(hub.downloads()) == 2
    hub.requests.clear()
    assert "converting" not in user.run(REPOSITORY).stderr and not hub.requests
    assert user.opens(REPOSITORY + ":f16", HF_HUB_OFFLINE="1") == 3
    assert sorted(path.name for path in user.cache.rglob("*.gguf")) == ["repo-F16.gguf", "repo-Q4_K_M.gguf"]


def test_an_unsupported_model_is_refused_before_its_weights(hub, user):
    hub.files = checkpoints.checkpoint_files(checkpoints.config_of("gpt2"), checkpoints.tensors_of("llama"))
    user.fails("model_type is gpt2")
    assert not hub.downloads()


def test_huggingface_hub_shares_the_cache(hub, user, model, monkeypatch):
    library = pytest.importorskip("huggingface_hub")
    # The environment's timeout is meant for a real hub, and a very long one overflows the library's HTTP client.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10)
    hub.files["sub/m-Q8_0.gguf"] = model(301)
    download = functools.partial(
        library.hf_hub_download, REPOSITORY, cache_dir=user.cache, endpoint=hub.url(), token=False
    )
    download(NAME)
    assert (user.opens(HF_HUB_OFFLINE="1"), user.opens(REPOSITORY + ":Q8_0")) == (300, 301)
    assert download("sub/m-Q8_0.gguf", local_files_only=True) == download("sub/m-Q8_0.gguf")
    assert len(hub.downloads()) == 2
    report = library.scan_cache_dir(user.cache)
    assert not report.warnings and [repository.nb_files for repository in report.repos] == [2]
