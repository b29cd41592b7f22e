import pytest

from kernelwright.launcher.shares.inlining import doubtful_in, read_remarks


def share(*costs):
    remarks = (
        f"remark: k.cu:1:1: f inlined into g with cost={each} (threshold=300)" for each in costs
    )
    return read_remarks("\n".join([*remarks, ""]).encode())[0]


@pytest.mark.parametrize(
    ("shares", "is_doubtful"),
    [
        ([share(60, -14940)], False),
        ([share(-14000)], True),
        ([share(60)], True),
        ([share(60, 60)], False),
        ([share(60, 90)], True),
        ([share(60, 60), share(60)], False),
        ([share(60, 60), share(90)], True),
    ],
)
def test_a_function_is_doubtful_if_its_last_call_may_have_been_favoured(shares, is_doubtful):
    assert doubtful_in(shares) == ({b"f"} if is_doubtful else set())
