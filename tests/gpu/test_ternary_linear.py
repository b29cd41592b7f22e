"""Every instruction set and the GPU must give the same bits as the exact reference.

The CPU's cases are marked too, as they need a built wheel. tests/integration runs them without one.
"""

import pytest

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["cuda", "cpu-auto", "cpu-avx512", "cpu-avx2", "cpu-portable"])
def target(request, ops):
    device, _, isa = request.param.partition("-")
    if isa not in ("", "auto", *ops.cpu_isas()):
        pytest.skip(f"this processor has no {isa}")
    return device, isa or "auto"


@pytest.fixture
def device(target):
    return target[0]


@pytest.fixture
def ternary(torch, randint):
    return lambda outputs, width: randint(-1, 2, outputs, width, dtype=torch.int8)


@pytest.fixture
def check(ops, torch, target, exact_codes):
    def compare(x, weight, scales, packed=None):
        packed = ops.pack_ternary(weight) if packed is None else packed
        actual = ops.ternary_linear(x, packed, scales, isa=target[1])
        codes, steps = exact_codes(x)
        sums = codes.double() @ weight.double().T
        expected = (sums.float() * (steps[..., None] * scales)).to(x.dtype)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        return actual

    return compare


@pytest.mark.parametrize("width", [64, 128, 192, 320, 2048, 2112, 8640])
def test_any_width(check, randn, ternary, dtype, width):
    check(randn(3, width, dtype=dtype), ternary(203, width), randn(203))


@pytest.mark.parametrize("outputs", [0, 1, 4, 5])
@pytest.mark.parametrize("shape", [(), (2, 3), (0,)])
def test_any_shape(check, randn, ternary, shape, outputs):
    check(randn(*shape, 64), ternary(outputs, 64), randn(outputs))


def test_is_close_to_the_unrounded_product(check, randn, ternary):
    x, weight, scales = randn(1024), ternary(256, 1024), randn(256)
    exact = (weight.double() * scales[:, None]) @ x.double()
    assert (check(x, weight, scales) - exact).norm() < 0.02 * exact.norm()


def test_any_layout(ops, torch, check, randn, ternary, awkward):
    weight = ternary(9, 256)
    packed = ops.pack_ternary(weight)
    check(awkward(3, 256, torch.float16), weight, awkward(2, 9, torch.float32)[0])
    unaligned = torch.cat([packed[0, :1], packed.flatten()])[1:].view_as(packed)
    for layout in (unaligned, packed.T.contiguous().T):
        check(randn(256), weight, randn(9), layout)


def test_the_largest_sums_do_not_overflow(torch, check, device):
    signs = torch.tensor([[1.0], [-1.0]], device=device).expand(2, 1 << 20)
    actual = check(127 * signs, signs, signs[0, :2])
    assert actual.tolist() == [[127 << 20, -127 << 20], [-127 << 20, 127 << 20]]


def test_extreme_rows_leave_their_neighbours_alone(check, randn, ternary):
    x = randn(5, 64)
    x[0], x[1, 5], x[2, 5], x[3] = 0, float("nan"), float("inf"), 1e-40
    actual = check(x, ternary(8, 64), randn(8))
    assert actual.isnan().all(1).tolist() == [False, True, True, False, False]


@pytest.mark.parametrize("target", [("cuda", "auto")], ids=["cuda"])
def test_more_bytes_than_32_bits_count(ops, torch, randn, huge):
    packed, x, scales = huge.view(torch.uint8), randn(32768), randn(len(huge))
    expected = ops.ternary_linear(x, packed[-8:].clone(), scales[-8:])
    assert ops.ternary_linear(x, packed, scales)[-8:].equal(expected)


@pytest.mark.parametrize("target", [("cuda", "auto"), ("cpu", "auto")], ids=["cuda", "cpu"])
@pytest.mark.parametrize(
    ("which", "spoil", "message"),
    [
        ("x", lambda t: t.double(), "float32, float16 or bfloat16, but is Double"),
        ("x", lambda t: t[0], "x must have at least one dimension"),
        ("x", lambda t: t[:60], r"multiple of 64, from 64 to 1048576, but x has shape \[60\]"),
        ("x", lambda t: t[:1].expand((1 << 20) + 64), "from 64 to 1048576"),
        ("x", lambda t: t.requires_grad_(), "no backward pass"),
        ("weight", lambda t: t.char(), "weight must have dtype Byte, but has Char"),
        ("weight", lambda t: t.T, r"shape \[outputs, 16\], .* but has \[16, 8\]"),
        ("scales", lambda t: t.half(), "scales must have dtype Float, but has Half"),
        ("scales", lambda t: t[:7], r"scales must have shape \[8\] .* but has \[7\]"),
        ("isa", lambda _: "neon", "isa is ('neon', but this processor offers: auto|for the CPU)"),
    ],
)
def test_bad_input_is_named(ops, randn, ternary, which, spoil, message):
    weight = ops.pack_ternary(ternary(8, 64))
    given = {"x": randn(64), "weight": weight, "scales": randn(8), "isa": "auto"}
    with pytest.raises(RuntimeError, match=f"ternary_linear.*{message}"):
        ops.ternary_linear(**{**given, which: spoil(given[which])})


@pytest.mark.parametrize("target", [("cuda", "auto")], ids=["cuda"])
@pytest.mark.parametrize("which", ["x", "weight", "scales"])
def test_mixed_devices_are_named(ops, randn, ternary, which):
    given = {"x": randn(64), "weight": ops.pack_ternary(ternary(8, 64)), "scales": randn(8)}
    with pytest.raises(RuntimeError, match=f"ternary_linear: {which} must be on .*but is on cpu"):
        ops.ternary_linear(**{**given, which: given[which].cpu()})


@pytest.mark.parametrize("target", [("cpu", "auto")], ids=["cpu"])
def test_packing_has_a_fixed_layout_and_takes_only_ternary_matrices(ops, torch, ternary):
    quarters = torch.tensor([[-1, 0, 1, 1]]).repeat_interleave(16, dim=1)
    assert ops.pack_ternary(quarters).tolist() == [[0b10_10_01_00] * 16]
    for value in (2, 0.5, float("nan")):
        with pytest.raises(ValueError, match="must be -1, 0 or 1"):
            ops.pack_ternary(torch.full((2, 64), value))
    with pytest.raises(ValueError, match=r"multiple of 64, but has shape \[2, 60\]"):
        ops.pack_ternary(ternary(2, 60))


@pytest.mark.parametrize("target", [("cpu", "auto")], ids=["cpu"])
def test_traces_to_one_graph(ops, torch, randn, ternary):
    arguments = randn(3, 64), ops.pack_ternary(ternary(8, 64)), randn(8)
    traced = torch.compile(ops.ternary_linear, fullgraph=True, backend="aot_eager")
    assert traced(*arguments).equal(ops.ternary_linear(*arguments))
