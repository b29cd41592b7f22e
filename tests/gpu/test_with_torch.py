"""The ops behave as torch's own do: traced, captured, and on any stream, thread or device."""

from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.gpu


@pytest.fixture
def layer(ops):
    def every_op(x, weight):
        y, total = ops.rms_norm(ops.rms_norm(x, weight), weight, residual=x)
        return ops.silu_and_mul(y), total

    return every_op


@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm", "silu_and_mul"])
def test_opcheck(ops, torch, randn, name):
    x, residual, weight = randn(64, 6).T, randn(6, 64), randn(64)
    arguments = {
        "rms_norm": (x, weight, 1e-6),
        "add_rms_norm": (x, residual, weight, 1e-6),
        "silu_and_mul": (x,),
    }
    report = torch.library.opcheck(getattr(torch.ops.kernelwright_ops, name), arguments[name])
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # torch's own
def test_compiles_to_one_graph_for_any_shape(torch, randn, layer):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for rows, width in [(5, 64), (33, 130)]:
        x, weight = randn(rows, width), randn(width)
        torch.testing.assert_close(compiled(x, weight), layer(x, weight), rtol=0, atol=0)


def test_cuda_graph_replays_on_new_data(torch, randn, layer):
    x, weight = randn(16, 512), randn(512)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = layer(x, weight)
    x.copy_(randn(16, 512))
    graph.replay()
    torch.testing.assert_close(captured, layer(x, weight), rtol=0, atol=0)


def test_runs_on_the_current_stream(torch, randn, layer):
    source, weight = randn(16, 512), randn(512)
    expected, x = layer(source, weight), torch.zeros_like(source)
    with torch.cuda.stream(torch.cuda.Stream()):
        layer(x, weight)  # fills this stream's memory pool, as allocating later could synchronize
        torch.cuda.synchronize()
        torch.cuda._sleep(100_000_000)  # a kernel on any other stream would now overtake the copy
        actual = layer(x.copy_(source), weight)
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_runs_on_a_thread_that_never_used_cuda(torch, randn, layer):
    x, weight = randn(16, 512), randn(512)
    expected = layer(x, weight)
    with ThreadPoolExecutor(1) as pool:
        actual = pool.submit(layer, x, weight).result()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_runs_on_the_device_of_its_input(torch, randn, layer):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    if torch.cuda.get_device_capability(0) != torch.cuda.get_device_capability(1):
        pytest.skip("needs two GPUs of one kind")
    x, weight = randn(16, 512), randn(512)
    actual = layer(x.to("cuda:1"), weight.to("cuda:1"))
    assert (actual[0].device.index, torch.cuda.current_device()) == (1, 0)
    torch.testing.assert_close(actual, layer(x, weight), check_device=False)
    with pytest.raises(RuntimeError, match="x's device, cuda:0, but is on cuda:1"):
        layer(x, weight.to("cuda:1"))


def test_takes_parameters_when_gradients_are_off(torch, randn, layer):
    x, weight = randn(16, 512), randn(512)
    with torch.no_grad():
        actual = layer(x, torch.nn.Parameter(weight))
    torch.testing.assert_close(actual, layer(x, weight), rtol=0, atol=0)
