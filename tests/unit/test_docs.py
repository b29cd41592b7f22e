import ast
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
SOURCES = sorted(ROOT.glob("python/kernelwright/**/*.py"))
#: kernelwright sets these for its own child processes.
INTERNAL_VARIABLES = {
    "KERNELWRIGHT_CELL_SETTINGS",
    "KERNELWRIGHT_CELL_TEMP",
    "KERNELWRIGHT_EXACT_ARCHS",
    "KERNELWRIGHT_INSIDE_NVCC",
    "KERNELWRIGHT_OUTSIDE_SETTINGS",
    "KERNELWRIGHT_REBUILDING",
}


def name_of(page):
    return str(page.relative_to(ROOT))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", MANUAL, ids=name_of)
def test_the_readme_leads_to_every_page(page):
    assert f"({name_of(page)})" in (ROOT / "README.md").read_text()


def test_the_page_of_commands_follows_the_parser():
    generator = runpy.run_path(str(ROOT / "scripts/generate_commands.py"))
    cure = "Run scripts/generate_commands.py."
    assert generator["PAGE"].read_text() == generator["page_text"](), cure


def codes_in(source):
    """Yields each literal that is passed as `code`, or assigned to that name."""
    for node in ast.walk(ast.parse(source.read_text())):
        is_passed = isinstance(node, ast.keyword) and node.arg == "code"
        is_assigned = isinstance(node, ast.Assign) and re.match(
            r"\(?code\b", ast.unparse(node.targets[0])
        )
        if is_passed or is_assigned:
            yield from re.findall(r"'([a-z]+(?:-[a-z]+)+|failed)'", ast.unparse(node.value))


def test_the_page_of_errors_has_exactly_the_codes():
    items = re.findall(r"^- (`.*?`): ", (ROOT / "docs/reference/errors.md").read_text(), re.M)
    listed = [code for item in items for code in re.findall(r"`(.+?)`", item)]
    assert sorted(listed) == sorted({code for source in SOURCES for code in codes_in(source)})


def test_the_page_of_variables_has_all_that_users_can_set():
    page = (ROOT / "docs/reference/variables.md").read_text()
    listed = page + page.replace("MYPKG_", "KERNELWRIGHT_")
    code = "".join(source.read_text() for source in SOURCES)
    named = set(re.findall(r'"(KERNELWRIGHT_\w+)"', code)) - INTERNAL_VARIABLES
    assert named and [name for name in named if name not in listed] == []
