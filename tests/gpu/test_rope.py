import pytest

pytestmark = pytest.mark.gpu

POSITIONS = 50
CANCELLATION = 1e-6  # float32's error in a difference of two products of about 5 at most


@pytest.fixture
def table(torch, randn):
    def make(rotated):
        angles = 3 * randn(POSITIONS, rotated // 2)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    return make


@pytest.fixture
def check(ops, assert_rounds_to):
    def compare(x, positions, cos_sin, interleaved=False):
        actual = ops.rope(x, positions, cos_sin, interleaved)
        assert_rounds_to(actual, exact(x, positions, cos_sin, interleaved), x.dtype, CANCELLATION)

    return compare


def exact(x, positions, cos_sin, interleaved=False):
    n = cos_sin.shape[1] // 2
    angles = cos_sin.double()[positions].unsqueeze(-2)
    cos, sin = angles[..., :n], angles[..., n:]
    first = slice(0, 2 * n, 2) if interleaved else slice(0, n)
    second = slice(1, 2 * n, 2) if interleaved else slice(n, 2 * n)
    u, v, y = x[..., first].double(), x[..., second].double(), x.double().contiguous()
    y[..., first], y[..., second] = u * cos - v * sin, v * cos + u * sin
    return y


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("width", "rotated"),
    [(2, 2), (6, 4), (16, 16), (64, 0), (72, 64), (80, 32), (96, 24), (128, 128), (576, 64)],
)
def test_any_width_and_share_of_it(
    check, randn, randint, table, dtype, width, rotated, interleaved
):
    x = randn(37, 5, width, dtype=dtype)
    check(x, randint(0, POSITIONS, 37), table(rotated), interleaved)


@pytest.mark.parametrize("shape", [(1,), (2, 3, 4), (70_000, 1), (0, 4), (3, 0)])
def test_any_leading_shape(check, randn, randint, table, shape):
    check(randn(*shape, 16), randint(0, POSITIONS, *shape[:-1]), table(16))


def test_any_layout(check, randn, randint, table, awkward, torch, dtype):
    positions = randint(0, POSITIONS, 18)[::2]
    check(awkward(9, 256, dtype).unflatten(1, (4, 64)), positions, table(64))
    check(randn(9, 4, 64, dtype=dtype) / 4, positions, awkward(POSITIONS, 64, torch.float32))


def test_scores_depend_only_on_the_distance(ops, torch, randn):
    angles = torch.arange(POSITIONS, device="cuda")[:, None] * randn(32).double()
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).float()
    query, key = randn(2, 1, 1, 64).expand(2, 40, 1, 64)
    positions = torch.arange(40, device="cuda")
    scores = (ops.rope(query, positions + 7, cos_sin) * ops.rope(key, positions, cos_sin)).sum(-1)
    torch.testing.assert_close(scores, scores[:1].expand(40, 1), rtol=0, atol=1e-4)
    assert abs(scores[0, 0] - query[0, 0] @ key[0, 0]) > 1e-2


def test_more_elements_than_32_bits_count(ops, randint, table, assert_rounds_to, huge):
    x, positions, cos_sin = huge.view(-1, 32, 128), randint(0, POSITIONS, len(huge)), table(128)
    expected = exact(x[-8:], positions[-8:], cos_sin)
    assert_rounds_to(ops.rope(x, positions, cos_sin)[-8:], expected, x.dtype, CANCELLATION)


@pytest.mark.parametrize(
    ("which", "spoil", "message"),
    [
        ("x", lambda t: t.cpu(), "x must be on a CUDA device, but is on cpu"),
        ("x", lambda t: t.double(), "float32, float16 or bfloat16, but is Double"),
        ("x", lambda t: t[0, 0], r"\[..., heads, width\] with an even width, but has \[8\]"),
        ("x", lambda t: t[..., :7], r"even width, but has \[4, 2, 7\]"),
        ("x", lambda t: t[..., :6], r"at most 6, but has shape \[50, 8\]"),
        ("x", lambda t: t.requires_grad_(), "no backward pass"),
        ("positions", lambda t: t.cpu(), "positions must be on x's device"),
        ("positions", lambda t: t.int(), "positions must have dtype Long, but has Int"),
        ("positions", lambda t: t[:3], r"positions must have shape \[4\] .* but has \[3\]"),
        ("cos_sin", lambda t: t.cpu(), "cos_sin must be on x's device"),
        ("cos_sin", lambda t: t.half(), "cos_sin must have dtype Float, but has Half"),
        ("cos_sin", lambda t: t[0], "cos_sin must be a matrix"),
        ("cos_sin", lambda t: t[:, :7], "even number of columns"),
    ],
)
def test_bad_input_is_named(ops, randn, randint, table, which, spoil, message):
    given = {"x": randn(4, 2, 8), "positions": randint(0, POSITIONS, 4), "cos_sin": table(8)}
    with pytest.raises(RuntimeError, match=f"rope.*{message}"):
        ops.rope(**{**given, which: spoil(given[which])})
