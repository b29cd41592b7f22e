import dataclasses
import re
from pathlib import Path

import pytest

from kernelwright.config import Config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_setting_is_on_the_reference_page():
    keys = {each.name.replace("_", "-") for each in dataclasses.fields(Config) if each.metadata}
    shown = re.findall(r"`([\w-]+)`", (ROOT / "docs/configuration.md").read_text())
    assert keys - set(shown) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
