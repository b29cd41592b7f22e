import pytest

pytestmark = pytest.mark.gpu("8.0")


@pytest.fixture(autouse=True)
def _feature(ops):
    if "int8_matmul" not in ops.built_ops():
        pytest.skip("built without the int8_matmul feature")


@pytest.fixture
def int8(torch, randint):
    return lambda *shape: randint(-128, 128, *shape, dtype=torch.int8)


@pytest.fixture(params=["auto", "sm80", pytest.param("sm90a", marks=pytest.mark.gpu("9.0a"))])
def check(request, ops, torch):
    def compare(a, b):
        actual = ops.int8_matmul(a, b, kernel=request.param)
        assert actual.dtype == torch.int32
        assert actual.double().equal(a.double() @ b.double().T)

    return compare


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 4, 16),
        (7, 12, 48),
        (128, 256, 128),
        (129, 260, 144),
        (2500, 3004, 1040),
        (70_001, 4, 16),
    ],
)
def test_any_size(check, int8, m, n, k):
    check(int8(m, k), int8(n, k))


@pytest.mark.parametrize(("shape", "n"), [((), 8), ((2, 3), 8), ((0,), 8), ((3,), 0)])
def test_any_leading_shape(check, int8, shape, n):
    check(int8(*shape, 32), int8(n, 32))


def test_any_layout(check, int8):
    check(int8(32, 9).T, int8(8 * 32 + 1)[1:].view(8, 32))
    check(int8(9 * 32 + 1)[1:].view(9, 32), int8(8, 64)[:, ::2])


def test_sums_too_large_for_float32_stay_exact(check, int8):
    a, b = int8(4, 131_056), int8(4, 131_056)
    a[0], b[0], b[1], a[1] = -128, -128, 127, a[1] | 0x70
    check(a, b)


def test_more_elements_than_32_bits_count(ops, torch, int8, huge):
    a, b = huge.view(torch.int8), int8(4, 8192)
    for kernel in ("auto", "sm80"):
        assert ops.int8_matmul(a, b, kernel)[-8:].double().equal(a[-8:].double() @ b.double().T)


@pytest.mark.parametrize(
    ("which", "spoil", "message"),
    [
        ("a", lambda t: t.cpu(), "a must be on a CUDA device, but is on cpu"),
        ("a", lambda t: t.float(), "a must have dtype Char, but has Float"),
        ("a", lambda t: t[:, :24], r"multiple of 16, .* but a has shape \[3, 24\]"),
        ("a", lambda t: t[:, :1].expand(3, 131_072), "from 16 to 131056"),
        ("b", lambda t: t.cpu(), "b must be on a's device"),
        ("b", lambda t: t.byte(), "b must have dtype Char, but has Byte"),
        ("b", lambda t: t.T, r"b must have shape \[n, 32\] .* but has \[32, 8\]"),
        ("b", lambda t: t[:7], "n a multiple of 4"),
        ("kernel", lambda _: "sm70", "kernel is 'sm70', but this build on this GPU offers: auto"),
    ],
)
def test_bad_input_is_named(ops, int8, which, spoil, message):
    given = {"a": int8(3, 32), "b": int8(8, 32), "kernel": "auto"}
    with pytest.raises(RuntimeError, match=f"int8_matmul.*{message}"):
        ops.int8_matmul(**{**given, which: spoil(given[which])})
