import pytest

pytestmark = pytest.mark.gpu

PAIRS = [[0, 5], [6, 1], [0, 2], [3, 3]]


@pytest.fixture
def check(ops, torch):
    def compare(cache, dim=0, padding=0):
        expected = cache.clone()
        for source, destination in PAIRS:
            expected.select(dim, destination).copy_(cache.select(dim, source))
        pairs = torch.tensor([[-1, -1]] * padding + PAIRS, device="cuda")
        assert ops.kv_block_copy(cache, pairs.T.contiguous().T, dim) is None
        assert cache.equal(expected)

    return compare


@pytest.mark.parametrize("size", [1, 7, 16, 17, 48, 4096, 32_784, 100_003])
@pytest.mark.parametrize("name", ["int8", "bfloat16", "float64"])
def test_any_block_size_and_dtype(check, torch, randint, size, name):
    check(randint(-100, 100, 7, size).to(getattr(torch, name)))


@pytest.mark.parametrize("dim", [0, 1, 2, 3, -1, -4])
def test_blocks_along_any_dimension(check, randn, dim):
    check(randn(7, 9, 10, 8), dim)


def test_padding_is_skipped(check, randn):
    check(randn(7, 64), padding=70_000)


def test_an_unaligned_cache_leaves_its_surroundings_alone(check, randn):
    memory = randn(7 * 64 + 2)
    ends = memory[[0, -1]]
    check(memory[1:-1].view(7, 64))
    assert memory[[0, -1]].equal(ends)


def test_nothing_to_copy(ops, check, randn, randint):
    check(randn(7, 0))
    cache = randn(7, 8)
    before = cache.clone()
    ops.kv_block_copy(cache, randint(0, 7, 0, 2))
    assert cache.equal(before)


def test_more_elements_than_32_bits_count(ops, torch, huge):
    last = len(huge) - 1
    expected = huge[[1, last - 1]]
    ops.kv_block_copy(huge, torch.tensor([[1, last], [last - 1, 0]], device="cuda"))
    assert huge[[last, 0]].equal(expected)


@pytest.mark.parametrize(
    ("which", "spoil", "message"),
    [
        ("cache", lambda t: t.cpu(), "cache must be on a CUDA device, but is on cpu"),
        ("cache", lambda t: t.T, "cache must be contiguous"),
        ("cache", lambda t: t[0, 0], "cache must have at least one dimension"),
        ("cache", lambda t: t.requires_grad_(), "no backward pass"),
        ("pairs", lambda t: t.cpu(), "pairs must be on cache's device"),
        ("pairs", lambda t: t.int(), "pairs must have dtype Long, but has Int"),
        ("pairs", lambda t: t.T, r"pairs must have shape \[copies, 2\], but has \[2, 4\]"),
        ("dim", lambda _: 2, r"dim is 2, but cache has shape \[7, 8\]"),
        ("dim", lambda _: -3, "dim is -3"),
    ],
)
def test_bad_input_is_named(ops, torch, randn, which, spoil, message):
    given = {"cache": randn(7, 8), "pairs": torch.tensor(PAIRS, device="cuda"), "dim": 0}
    with pytest.raises(RuntimeError, match=f"kv_block_copy.*{message}"):
        ops.kv_block_copy(**{**given, which: spoil(given[which])})
