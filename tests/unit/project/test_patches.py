import subprocess

import pytest

from kernelwright.environment import Environment
from kernelwright.errors import ConfigError
from kernelwright.files import write_atomically
from kernelwright.project.checkout.patches import apply_patches

HUNK = "@@ -1,2 +1,2 @@\n first\n-old\n+new\n"


@pytest.fixture
def patched(tmp_path):
    """Applies a patch to a project that lies in a subfolder of its repository."""
    top = tmp_path / "top"
    write_atomically(top / "ops/src/k.cu", "first\nold\n")
    subprocess.run(["git", "init", "-q"], cwd=top, check=True)

    def apply(text):
        write_atomically(tmp_path / "fix.diff", text)
        apply_patches([tmp_path / "fix.diff"], top, top / "ops", tmp_path, Environment.current())
        return (top / "ops/src/k.cu").read_text()

    return apply


@pytest.mark.parametrize(
    "head",
    [
        "diff --git a/ops/src/k.cu b/ops/src/k.cu\n--- a/ops/src/k.cu\n+++ b/ops/src/k.cu\n",
        "diff --git a/src/k.cu b/src/k.cu\n--- a/src/k.cu\n+++ b/src/k.cu\n",
        "--- src/k.cu.orig\t2026-01-01\n+++ src/k.cu\t2026-01-02\n",
    ],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_patch_applies_however_it_was_made_and_saved(patched, head, ending):
    assert patched((head + HUNK).replace("\n", ending)) == "first\nnew\n"


def test_a_patch_that_lost_its_last_newline_applies(patched):
    assert patched(f"--- a/src/k.cu\n+++ b/src/k.cu\n{HUNK}".rstrip()) == "first\nnew\n"


@pytest.mark.parametrize(
    "text",
    [
        "",
        "--- a/src/k.cu\n+++ b/src/k.cu\n" + HUNK.replace("old", "other"),
        "--- /dev/null\n+++ b/../../outside\n@@ -0,0 +1 @@\n+new\n",
    ],
)
def test_a_patch_that_does_not_apply_is_refused(patched, refused, tmp_path, text):
    with refused(ConfigError, "bad-patch", "fix.diff"):
        patched(text)
    assert not (tmp_path / "outside").exists()
