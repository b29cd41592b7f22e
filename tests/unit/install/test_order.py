"""Requirements files, as people write and save them."""

import contextlib
import random

import pytest

from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.install.sources.order import Order, Wanted
from kernelwright.versions import Release

HASH = "sha256:" + "ab" * 32
TEXT = f"""\
# Models
Flash_Attn[fast] >= 2.0  # It is slow to build.
old ; python_version < "3.8"
pinned==1.0 \\
    --hash={HASH}
dep @ git+https://${{TOKEN}}@example.org/dep.git@v1#subdirectory=ops ; sys_platform == "linux"
git+https://example.org/egg#egg=Egg
./local[dev]
-e ./local
local
-f wheels
--extra-index-url=https://example.org/simple
-c more/limits.txt
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    for folder in ("local", "wheels", "more"):
        (tmp_path / folder).mkdir()
    (tmp_path / "more/limits.txt").write_text("flash-attn<3")
    monkeypatch.chdir(tmp_path)

    def run(content):
        order, file = Order(), tmp_path / "requirements.txt"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        order.add_file(file, Release(3, 11), Environment({"TOKEN": "t0"}))
        return order

    return run


def test_each_kind_of_line(read, tmp_path):
    order = read(TEXT)
    assert [each.line for each in order.wanted] == [
        "flash-attn[fast]>=2.0",
        f"pinned==1.0 --hash={HASH}",
        "dep @ git+https://t0@example.org/dep.git@v1#subdirectory=ops",
        "egg @ git+https://example.org/egg#egg=Egg",
        f"{tmp_path.as_uri()}/local[dev]",
        f"-e {tmp_path.as_uri()}/local",
        "local",
    ]
    assert order.links == [f"{tmp_path.as_uri()}/wheels"]
    assert order.indexes == ["https://example.org/simple"]
    assert order.narrowed(Wanted("flash-attn")).line == "flash-attn[fast]<3,>=2.0"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", " \r\n", "\r"])
def test_any_way_to_save_it_gives_the_same(read, encoding, ending):
    assert read(TEXT.replace("\n", ending).rstrip().encode(encoding)) == read(TEXT)


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("--require-hashes", "bad-requirement"),
        ("a ; nonsense", "bad-requirement"),
        ("a --hash=1", "bad-requirement"),
        ("-f 'open", "bad-requirement"),
        ("a = 1", "no-such-source"),
        ("./absent", "no-such-source"),
        ("-f absent", "no-such-source"),
    ],
)
def test_a_wrong_line_is_named(read, refused, line, code):
    with refused(InputError, code, "requirements.txt, line 2"):
        read(f"good\n{line}")


def test_a_file_that_includes_itself_is_refused(read, refused):
    with refused(InputError, "bad-requirement", "includes itself"):
        read("-r requirements.txt")


def test_any_text_is_read_or_refused(read):
    chance, found = random.Random(1), 0
    pieces = [*"a1 ;#@[]=<-\\\"'\n\0é/", "-r", "-e", "--hash", "://", "git+http", "${A}", "os_name"]
    for _ in range(400):
        with contextlib.suppress(InputError):
            lines = [it.line for it in read("".join(chance.choices(pieces, k=5))).wanted]
            assert not any("\n" in each for each in lines)
            found += len(lines)
    assert found
