import os
import random
import string
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelwright.cli import main
from kernelwright.errors import InputError
from kernelwright.files import process_name
from kernelwright.reporting import masked, reporting_here, reporting_to, say


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:pw@example.org/simple", "https://***@example.org/simple"),
        ("torch @ http://me:p/w@127.0.0.1:80/t.whl", "torch @ http://***@127.0.0.1:80/t.whl"),
        ("http://me:12/3@mirror/simple", "http://***@mirror/simple"),
        ("http://first.last:12/3@example.org/x", "http://***@example.org/x"),
        ("git+https://me:p@w@example.org/a.git@v1.0", "git+https://***@example.org/a.git@v1.0"),
        ("https://me@example.com:p/w@example.org/x", "https://***@example.org/x"),
        ("https://abc123@example.org/a", "https://***@example.org/a"),
        ("redis://:pw@localhost:6379", "redis://***@localhost:6379"),
        ("a @ https//me:pw@example.org/a", "a @ https//me:***@example.org/a"),
        ("No https://h/a.zip?token=abc&v=2#egg=a.", "No https://h/a.zip?token=***&v=***#egg=a."),
        ('"https://h/a?private_token=abc"', '"https://h/a?private_token=***"'),
        ("(https://h/a?abc): 404", "(https://h/a?***): 404"),
        ("https://example.org/t/abc/conda-forge", "https://example.org/t/***/conda-forge"),
        (
            "retries exceeded with url: /a/b.whl?sig=abc (",
            "retries exceeded with url: /a/b.whl?sig=*** (",
        ),
        (r'"no \"https://h/a?token=abc\""', r'"no \"https://h/a?token=***\""'),
        ("Authorization: Bearer abc.def", "Authorization: Bearer ***"),
    ],
)
def test_credentials_are_masked(text, expected):
    assert masked(text) == masked(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "git+https://example.org/a/b.git@release/1.0#subdirectory=c",
        "git+http://127.0.0.1:8080/a.git@v1.0",
        "git+ssh://git@example.org/a/b",
        "undefined reference to `std::terminate()@GLIBCXX_3.4.30'",
        "torch @ file:///tmp/t/a/torch.whl",
        "return a?b=1:2;",
        "Did you mean https://example.org/simple?",
    ],
)
def test_other_text_stays(text):
    assert masked(text) == text


def test_no_part_of_a_random_password_is_left():
    chance = random.Random(1)
    for _ in range(500):
        middle = "".join(chance.choices(string.digits + "ab/@:?#&=+%!$", k=chance.randrange(6)))
        host = chance.choice(["example.org", "10.0.0.1:8080", "localhost:99"])
        text = f"pkg @ https://me:SE{middle}CRET@{host}/pkg.whl failed"
        assert masked(text) == f"pkg @ https://***@{host}/pkg.whl failed", text


def test_the_value_of_a_secret_variable_is_masked():
    names = ["GH_TOKEN", "SLACK_WEBHOOK_URL", "MYSQL_PWD", "GH_PAT_2", "MY_APIKEY", "pass"]
    secrets = {name: f"value-of-{name}" for name in names} | {"SSH_KEY": "first line\nsecond line"}
    others = {"MAX_TOKEN": "8192", "MAX_TOKENS": "16777216", "PASS_NAME": "unrolling"}
    shown = " ".join([*secrets.values(), "from --set", *others.values()]).replace("\n", " ")
    script = (
        "from kernelwright import reporting; from kernelwright.config.loading import read_outside;"
        f"read_outside(None, ['env.HF_TOKEN=from --set']); reporting.say({shown!r})"
    )
    variables = {**os.environ, **secrets, **others}
    said = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert said.split() == ["***"] * 9 + list(others.values())


@pytest.mark.parametrize(
    "word",
    ["https://h/a.zip?SECRET", "https://me:a/SECRET@mirror/", "--set=env.HF_TOKEN=SECRET"],
)
def test_the_name_in_a_lock_file_holds_no_credential(monkeypatch, word):
    monkeypatch.setattr(sys, "orig_argv", ["python", "/bin/kernelwright", "install", word])
    assert "kernelwright install" in process_name() and "SECRET" not in process_name()


def test_wrong_arguments_and_crashes_are_masked(monkeypatch, capsys):
    url = "https://me:SECRET@example.org/a"
    for arguments in (["build", "a", url], [url], ["plan", f"--json={url}"]):
        with pytest.raises(SystemExit):
            main(arguments)
    monkeypatch.setattr("kernelwright.cli.cache.show", lambda *_: int(url))
    assert main(["cache"]) == 1
    said = capsys.readouterr().err
    assert said.count("***@example.org") == 4 and "SECRET" not in said


def test_an_error_is_masked_in_a_traceback_too():
    assert "pw" not in repr(InputError("http://me:pw@example.org", "Not http://me:pw@example.org"))


def test_another_thread_can_keep_the_reporter(capsys):
    lines = []
    with reporting_to(lines.append), ThreadPoolExecutor(1) as pool:
        pool.submit(reporting_here(say), "inside").result()
    say("outside")
    assert (lines, capsys.readouterr().out) == (["inside"], "outside\n")
