"""keepquant.Matrix on NumPy's arrays and PyTorch's tensors. The values are integers, so every product is exact."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.install import import_package

COLUMNS, ROWS, EXPERTS, Q8_0 = 256, 48, 4, 8
RANDOM = np.random.default_rng(1)
WEIGHTS = RANDOM.integers(-127, 128, (EXPERTS, ROWS, COLUMNS)).astype(np.float32)
X = RANDOM.integers(-127, 128, (6, 2, COLUMNS)).astype(np.float32)
X[..., ::32] = 127  # so that quantizing the activations loses nothing
Y = X @ WEIGHTS[0].T
IDS = RANDOM.integers(0, EXPERTS, (6, 2)).astype(np.int32)
ROUTED = np.einsum("tsrc,tsc->tsr", WEIGHTS[IDS], X)


def blocks_of(weights):
    blocks = np.ones(weights.size // 32, [("scale", "<f2"), ("codes", "i1", 32)])
    blocks["codes"] = weights.reshape(-1, 32)
    return blocks.view(np.uint8)


def matrices(keepquant, device):
    device, shape = keepquant.Device(device, threads=1), {"type": Q8_0, "columns": COLUMNS, "rows": ROWS}
    stack = keepquant.Matrix(blocks_of(WEIGHTS), device, experts=EXPERTS, **shape)
    return keepquant.Matrix(blocks_of(WEIGHTS[0]), device, **shape), stack


@pytest.fixture(scope="module")
def keepquant(build, tmp_path_factory):
    return import_package(build, tmp_path_factory.mktemp("package"))


@pytest.fixture(scope="module")
def matrix(keepquant):
    return matrices(keepquant, "cpu")[0]


@pytest.fixture(scope="module")
def stack(keepquant):
    return matrices(keepquant, "cpu")[1]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def on_gpu(keepquant, torch):
    return matrices(keepquant, "cuda") if torch.cuda.is_available() else pytest.skip("PyTorch has no GPU")


@pytest.mark.parametrize("view", [np.s_[:], np.s_[0, 0], np.s_[:, 1], np.s_[::2, :1], np.s_[:0], np.s_[None, 2:]])
@pytest.mark.parametrize("element", [np.float32, np.float16])
def test_any_leading_dimensions_and_stride(matrix, view, element):
    np.testing.assert_array_equal(matrix.multiply(X.astype(element)[view]), Y[view], strict=True)


def test_out_is_written_in_place_and_nothing_beside_it(matrix):
    wide = np.full((6, 2, ROWS + 3), 7, np.float32)
    out = wide[..., 1:-2]
    assert matrix.multiply(X, out) is out
    assert (out == Y).all() and (wide[..., [0, -2, -1]] == 7).all()


def test_experts(stack):
    assert (stack.multiply(X, expert_ids=IDS) == ROUTED).all()
    assert (stack.multiply(X[:, 0], expert_ids=IDS) == np.einsum("tsrc,tc->tsr", WEIGHTS[IDS], X[:, 0])).all()


def test_a_read_only_input_and_a_producer_from_before_version_1(matrix):
    class Old:
        __dlpack_device__ = staticmethod(X.__dlpack_device__)

        def __dlpack__(self, stream):
            return X.__dlpack__()

    assert (matrix.multiply(np.broadcast_to(X, X.shape)) == Y).all()
    assert (matrix.multiply(Old(), np.empty_like(Y)) == Y).all()


def test_tensors_of_a_gguf_file(keepquant, tmp_path):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "none")
    for name, weights in (("plain", WEIGHTS[0]), ("stack", WEIGHTS)):
        blocks = blocks_of(weights).reshape(*weights.shape[:-1], -1)
        writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    plain, stack = (keepquant.Matrix.from_gguf(each, "cpu") for each in gguf.GGUFReader(tmp_path / "a.gguf").tensors)
    assert (plain.multiply(X) == Y).all() and (stack.multiply(X, expert_ids=IDS) == ROUTED).all()


@pytest.mark.parametrize(
    ("x", "out", "error", "message"),
    [
        (X.astype(float), None, TypeError, "x must be float32 or"),
        ([1.0], None, TypeError, "a list is no array"),
        (X[..., :128], None, ValueError, "x has 128 columns"),
        (X[::-1, 0], None, ValueError, "rows of x"),
        (X[::2], None, ValueError, "rows of x"),
        (np.asfortranarray(X[0]), None, ValueError, "rows of x"),
        (np.broadcast_to(X[0, 0], X.shape), None, ValueError, "rows of x"),
        (np.array(1, np.float32), None, ValueError, "no dimensions"),
        (X, Y[:5].copy(), ValueError, "out has the shape"),
        (X, np.empty_like(Y, np.float16), TypeError, "out must be float32"),
        (X, np.broadcast_to(Y, Y.shape), ValueError, "read-only"),
    ],
)
def test_wrong_arrays_are_refused(matrix, x, out, error, message):
    with pytest.raises(error, match=message):
        matrix.multiply(x, out)


def test_wrong_experts_are_refused(keepquant, stack):
    for ids in (IDS[:5], IDS[:, :0], np.tile(IDS, 2)[:, :2]):
        with pytest.raises(ValueError, match="expert_ids of shape"):
            stack.multiply(X[:, 0], expert_ids=ids)
    with pytest.raises(TypeError, match="int32"):
        stack.multiply(X, expert_ids=IDS.astype(np.int64))
    with pytest.raises(keepquant.Error, match="ids run from 0 to 3") as caught:
        stack.multiply(X, expert_ids=IDS + EXPERTS)
    assert caught.value.status == "KQ_ERROR_ARGUMENT"


class Disguised:
    """A host array that says it is on cuda:1. A CPU takes such pointers as its device's."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 2, 1

    def __dlpack__(self, stream, **options):
        assert stream == -1
        return self.array.__dlpack__(**options)


def test_device_arrays_go_to_their_own_device_with_their_stream(keepquant, stack, monkeypatch):
    x, out, ids = Disguised(X), Disguised(np.empty_like(ROUTED)), Disguised(IDS)
    with pytest.raises(ValueError, match="x is on cuda:1, but the matrix is on cpu"):
        stack.multiply(x, out, expert_ids=ids, stream=0)
    monkeypatch.setattr(stack.device, "name", "cuda:1")
    with pytest.raises(ValueError, match="expert_ids is on the host, but x is on cuda:1"):
        stack.multiply(x, out, expert_ids=IDS, stream=0)
    with pytest.raises(TypeError, match="needs a stream"):
        stack.multiply(x, out, expert_ids=ids)
    assert (stack.multiply(x, out, expert_ids=ids, stream=0).array == ROUTED).all()
    assert np.isnan(stack.multiply(x, out, expert_ids=Disguised(IDS + EXPERTS), stream=0).array).all()
    with pytest.raises(keepquant.Error, match="expert id"):
        stack.check()


def test_a_matrix_is_freed_before_its_device_even_in_a_cycle(keepquant, monkeypatch):
    freed, real = [], keepquant._library.Handle.__init__

    def noting(self, pointer, free, *parents, **options):
        real(
            self,
            pointer,
            lambda made: (freed.append(keepquant._library.ffi.typeof(made).item.cname), free(made)),
            *parents,
            **options,
        )

    monkeypatch.setattr(keepquant._library.Handle, "__init__", noting)
    cycle = list(matrices(keepquant, "cpu"))
    cycle[0].device.users = cycle
    del cycle
    gc.collect()
    gc.collect()
    assert freed == ["kq_matrix", "kq_matrix", "kq_device"]


def test_threads_take_turns(matrix):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda i: (matrix.multiply(X[i % 6]) == Y[i % 6]).all(), range(400)))


@pytest.mark.parametrize("element", ["float32", "float16", "bfloat16"])
def test_torch_on_the_host(torch, matrix, element):
    y = matrix.multiply(torch.tensor(X, dtype=getattr(torch, element))[:, 1])
    assert y.dtype == torch.float32 and (y.numpy() == Y[:, 1]).all()


@pytest.mark.parametrize("element", ["float32", "float16", "bfloat16"])
def test_gpu_tensors(torch, on_gpu, element):
    matrix, stack = on_gpu
    x, ids = torch.tensor(X, dtype=getattr(torch, element), device="cuda"), torch.tensor(IDS, device="cuda")
    y = matrix.multiply(x[:, 1])
    assert y.is_cuda and y.tolist() == Y[:, 1].tolist()
    assert stack.multiply(x, expert_ids=ids).tolist() == ROUTED.tolist()
    stack.check()


def test_gpu_and_host_arrays_do_not_mix(keepquant, torch, on_gpu):
    matrix, stack = on_gpu
    x = torch.tensor(X, device="cuda")
    assert (matrix.multiply(X) == Y).all()
    with pytest.raises(ValueError, match="out is on the host, but x is on cuda:0"):
        matrix.multiply(x, torch.tensor(Y))
    assert stack.multiply(x, expert_ids=torch.tensor(IDS + EXPERTS, device="cuda")).isnan().all()
    with pytest.raises(keepquant.Error, match="expert id"):
        stack.check()


def test_gpu_products_are_captured_from_the_current_stream(torch, on_gpu):
    """Capture fails on a wait or a copy through the host, and a replay shows that the tensors' own memory is used."""
    x, out, graph = torch.zeros(X.shape, device="cuda"), torch.zeros(Y.shape, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        on_gpu[0].multiply(x, out)
    x.copy_(torch.tensor(X))
    assert not out.any()
    graph.replay()
    assert out.tolist() == Y.tolist()
