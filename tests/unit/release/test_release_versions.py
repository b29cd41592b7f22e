import random

import pytest
from packaging.version import Version

from kernelwright.errors import InputError
from kernelwright.release.sdist import Commit

SHA = "0123456789abcdef" * 2 + "01234567"


@pytest.mark.parametrize("tag", ["v1.2.0", "1.2", "my-ops-v1.2.0", "ops/1.2.0"])
def test_a_tag_names_the_version(tag):
    assert Commit(SHA, 0, ["latest", tag], []).tag_for(Version("1.2.0+cu130")) == tag


@pytest.mark.parametrize("tag", ["v1.2.1", "v11.2.0", "v1.2.0-rc1", "v0.9-1.2.0x"])
def test_a_tag_names_another(tag, refused):
    with refused(InputError, "wrong-tag", tag):
        Commit(SHA, 0, [tag], []).tag_for(Version("1.2.0"))


def test_a_nightly_sorts_between_the_releases_around_it():
    dice = random.Random(8)
    for _ in range(200):
        minor, moment = dice.randrange(20), dice.randrange(1 << 31)
        version = Version(f"1.{minor}{dice.choice(['', 'rc1', '.post2'])}")
        before, after, later = (
            Commit(SHA, moment + offset, [], tags).nightly(version)
            for offset, tags in ((0, []), (0, [f"v{version}"]), (1, [f"v{version}"]))
        )
        assert before < version < after < later < Version(f"1.{minor}.1.dev0")
        assert after.local == "g012345678"
