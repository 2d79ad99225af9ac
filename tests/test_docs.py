"""Each page's `python` and `bash` blocks run in order, in one empty folder. Blocks fenced otherwise do not run.

An `output` block is what the block before it prints, with `...` for anything that is left out. The raw files that a
page starts from, such as a folder of photos, are made by the script of its name in `tests/pages`, if there is one.
"""

import inspect
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import mmaptool
import mmaptool.torch
from tests.conversion.helpers import keywords_of
from tests.support import ROOT, invoke, run, slow

README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(python|bash|output)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PUBLIC = {name: getattr(module, name) for module in (mmaptool, mmaptool.torch) for name in module.__all__}
COMMANDS = re.findall(r"^  ([a-z-]+)  ", invoke("--help").stdout.partition("Commands:")[2], re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


def label(page):
    return page.relative_to(ROOT).as_posix()


def marked(page):
    """A page that uses transformers or a model from the Hub runs with the trainers. One that loads torch is slow."""
    code = "".join(code for language, code in BLOCK.findall(read(page)) if language != "output")
    if re.search(r"^from (transformers|trl) import|--tokenizer [\w-]+/", code, re.MULTILINE):
        return pytest.param(page, marks=pytest.mark.trainers)
    return slow(page) if "torch" in code or "mmaptool check" in code else page


def shows(shown, printed):
    """Spacing and line breaks are free, since they depend on the terminal and on the widest cell of a column."""
    pieces = [re.escape(" ".join(piece.split())) for piece in shown.split("...")]
    return re.fullmatch(".*".join(pieces), " ".join(printed.split()))


def for_this_host(shown):
    """The pages show Linux in Docker. Elsewhere a fix is worded for that host, so only its wording is left open."""
    if mmaptool.host().environment == "docker":
        return shown
    return re.sub(r"docker run .*", "...", shown)


@pytest.mark.skipif(os.name == "nt" or not shutil.which("bash"), reason="the examples are for bash")
@pytest.mark.parametrize("page", [marked(page) for page in PAGES if BLOCK.search(read(page))], ids=label)
def test_examples_run_and_print_what_is_shown(page, tmp_path):
    env = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]), "COLUMNS": "80"}
    make_inputs = ROOT / "tests/pages" / f"{page.stem.lower().replace('-', '_')}.py"
    if make_inputs.exists():
        run([sys.executable, make_inputs], cwd=tmp_path)
    printed = ""
    blocks = BLOCK.findall(read(page))
    for number, (language, code) in enumerate(blocks):
        if language == "output":
            if sys.platform == "linux":  # other systems have other limits, and print other figures
                assert shows(for_this_host(code), printed), f"shown:\n{code}\nprinted:\n{printed}"
            continue
        script = tmp_path / f"example_{number}.{'py' if language == 'python' else 'sh'}"
        script.write_text(code, encoding="utf-8")
        command = [sys.executable, script] if language == "python" else ["bash", "-e", script]
        is_negative = any(text.startswith(("FAILS", "failed")) for _, text in blocks[number + 1 : number + 2])
        printed = run(command, cwd=tmp_path, env=env, code=1 if is_negative else 0).stdout


@pytest.mark.parametrize("page", PAGES, ids=label)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", read(page))):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings]


def test_the_readme_lists_every_page():
    assert [label(page) for page in PAGES if page != README and f"({label(page)})" not in read(README)] == []


def keywords(function):
    found = inspect.signature(function).parameters.values()
    named = {each.name for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)} - {"self"}
    return named | keywords_of(function) if function in (mmaptool.convert, mmaptool.write) else named


def names_within(public):
    if inspect.isfunction(public):
        return keywords(public)
    if issubclass(public, Exception):
        return set(vars(public("cause")))
    members = {name: getattr(public, name) for name in dir(public) if not name.startswith("_")}
    return set(members).union(*(keywords(each) for each in members.values() if inspect.isfunction(each)))


@pytest.mark.parametrize("name", PUBLIC)
def test_the_api_page_has_every_public_name_and_keyword(name):
    sections = dict(re.findall(r"^## `(\w+)`\n(.*?)(?=^## |\Z)", read(ROOT / "docs/api.md"), re.MULTILINE | re.DOTALL))
    as_code = " ".join(re.findall(r"`([^`]*)`", sections[name]))
    assert names_within(PUBLIC[name]) - set(re.findall(r"\w+", as_code)) == set()


def test_help_lists_the_commands():
    assert {"check", "convert", "dry-run", "shm"} <= set(COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_every_option_that_the_docs_use(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    shown = invoke(command, "--help").stdout
    assert re.search(rf"Examples?:.*mmaptool\s+{command}", shown, re.DOTALL)
    uses = re.findall(rf"mmaptool {command} ([^`#|&\n]*)", "\n".join(map(read, PAGES)).replace("\\\n", ""))
    used = {option for use in uses for option in re.findall(r"(?<!\S)--[a-z-]+", use.split(" -- ")[0])}
    assert used <= {"--debug", *re.findall(r"--[a-z-]+", shown)}
