"""torch and the kernels come as fixtures, so that these tests can be collected without them."""

import importlib

import pytest

from kernelwright import pytest_plugin


def pytest_addoption(pluginmanager):
    # A checkout that is only on PYTHONPATH has no entry point to load the plugin.
    if not pluginmanager.is_registered(pytest_plugin):
        pluginmanager.register(pytest_plugin)


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch", reason="torch is not installed")


@pytest.fixture(scope="session")
def ops(torch):
    return importlib.import_module("kernelwright_ops")


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request, torch):
    return getattr(torch, request.param)


@pytest.fixture
def device():
    return "cuda"


@pytest.fixture
def generator(torch, device):
    return torch.Generator(device).manual_seed(0)


@pytest.fixture
def randn(torch, device, generator):
    def make(*shape, dtype=torch.float32):
        return torch.randn(shape, dtype=dtype, device=device, generator=generator)

    return make


@pytest.fixture
def randint(torch, device, generator):
    def make(low, high, *shape, dtype=torch.int64):
        return torch.randint(low, high, shape, dtype=dtype, device=device, generator=generator)

    return make


@pytest.fixture
def exact_codes(torch):
    """What quantizing must give: each float32 step is done in float64 and rounded."""

    def quantize(x):
        largest = x.double().abs().amax(-1, keepdim=True)
        scales = (largest / torch.full_like(largest, 127)).float()
        scales = scales.clamp(min=torch.finfo(torch.float32).tiny)
        inverse = scales.double().reciprocal().float()
        codes = (x.double() * inverse).float().round().nan_to_num(0)
        return codes.to(torch.int8), scales.squeeze(-1)

    return quantize


@pytest.fixture(params=["unaligned", "every-other", "row-slice", "transposed", "broadcast"])
def awkward(request, randn):
    """Makes a [rows, width] tensor that is not both contiguous and 16-byte aligned."""
    return {
        "unaligned": lambda r, w, dtype: randn(r * w + 1, dtype=dtype)[1:].view(r, w),
        "every-other": lambda r, w, dtype: randn(r, 2 * w, dtype=dtype)[:, ::2],
        "row-slice": lambda r, w, dtype: randn(r, 3 * w, dtype=dtype)[:, w : 2 * w],
        "transposed": lambda r, w, dtype: randn(w, r, dtype=dtype).T,
        "broadcast": lambda r, w, dtype: randn(1, w, dtype=dtype).expand(r, w),
    }[request.param]


@pytest.fixture
def assert_rounds_to(torch):
    """Checks a result against float64, allowing one rounding and a little float32 error."""

    def check(actual, exact, dtype, cancellation=1e-30):
        assert actual.dtype == dtype
        assert actual.is_contiguous()
        limits = torch.finfo(dtype)
        torch.testing.assert_close(
            actual.double(),
            exact,
            rtol=limits.eps / 2 + 4e-6,
            atol=max(limits.tiny * limits.eps, cancellation),
            equal_nan=True,
        )

    return check


@pytest.fixture
def huge(torch):
    """A float16 matrix with more elements than 32 bits can count, and rows that all differ."""
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    yield torch.randn((1 << 20) + 3, 4096, dtype=torch.float16, device="cuda")
    torch.cuda.empty_cache()
