def test_the_extension_loads():
    from tiny_ops import _C

    assert _C.__doc__.endswith("module.cpp")
