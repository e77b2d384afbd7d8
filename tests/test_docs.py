"""Runs the manual's examples, each page in a temporary directory with a copy of the bundled specs.

A code block with a `title` is written to that file, and a page's `python` blocks run in one namespace. In a
`console` block each `$ nnspec` line is run, and the lines below it must appear in order in its standard error
followed by its standard output, with `...` as a wildcard. The exit status must be 0, unless the command ends
in `# exit status N`. A page that reads `tables/` gets a copy of that directory of public data, or is skipped.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.reference import PAGES as PAGE_GENERATORS

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL_PAGES = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, *MANUAL_PAGES]
CODE_BLOCK_PATTERN = re.compile(r'^```(\w*)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def find_runnable_blocks(page):
    """Return the language, title and text of each code block in `page` that is run or written to a file."""
    blocks = CODE_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8"))
    return [
        (language, title, text)
        for language, title, text in blocks
        if title or language in ("python", "console")
    ]


def normalize_whitespace(line):
    return " ".join(line.split())


def assert_lines_match(expected_lines, output):
    """Assert that `expected_lines` match a subsequence of the lines in `output`."""
    remaining_lines = map(normalize_whitespace, output.splitlines())
    for expected in map(normalize_whitespace, expected_lines):
        if expected in ("", "..."):
            continue
        pattern = ".*".join(re.escape(literal.strip()) for literal in expected.split("..."))
        assert any(re.fullmatch(pattern, line) for line in remaining_lines), f"{expected!r} not in\n{output}"


def run_console_command(command, cli):
    """Run `command`, assert its exit status, and return its output."""
    program, *arguments = shlex.split(command, comments=True)
    if program == "cat":
        return Path(*arguments).read_text(encoding="utf-8")
    assert program == "nnspec", f"cannot run {command!r}: expected nnspec or cat"
    result = cli(*arguments)
    status_match = re.search(r"# exit status (\d+)$", command)
    expected_status = int(status_match[1]) if status_match else 0
    assert result.status == expected_status, (command, result.err)
    return result.err + result.out


@pytest.mark.parametrize("page", list(filter(find_runnable_blocks, PAGES)), ids=lambda page: page.name)
def test_examples_run_as_documented(page, tmp_path, monkeypatch, cli, request):
    if any("tables/" in text for _, _, text in find_runnable_blocks(page)):
        shutil.copytree(request.getfixturevalue("shared_data") / "tables", tmp_path / "tables")
    shutil.copytree(ROOT / "specs", tmp_path / "specs")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, title, text in find_runnable_blocks(page):
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            Path(title).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(compile(text, f"<example in {page.name}>", "exec"), namespace)
        else:
            for example in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                command, *expected_lines = example.splitlines()
                assert_lines_match(expected_lines, run_console_command(command, cli))


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text(encoding="utf-8"))


def list_heading_anchors(page):
    """Return each heading's anchor, as GitHub derives it."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), flags=re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    prose = re.sub(r"`[^`\n]*`", "", read_prose(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_heading_anchors(target)


def test_readme_links_to_every_page():
    readme_text = README.read_text(encoding="utf-8")
    assert [page.name for page in MANUAL_PAGES if f"(docs/{page.name})" not in readme_text] == []


@pytest.mark.parametrize("name", PAGE_GENERATORS)
def test_generated_pages_are_current(name):
    actual = (ROOT / "docs" / name).read_text(encoding="utf-8")
    assert actual == PAGE_GENERATORS[name](), "run python -m tests.reference"
