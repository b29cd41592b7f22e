from tiny_ops import library


def test_the_library_loads():
    assert library.origin().endswith(b"origin.cpp")
