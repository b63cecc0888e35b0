"""The README and the manual: examples run, links resolve, and the reference is complete."""

import inspect
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import mlestat as ml
from mlestat.inference.hypothesis import TestResult
from mlestat.inputs.design import Design
from mlestat.results.bootstrap import Bootstrap
from mlestat.results.grouped import GroupedFit
from mlestat.results.study import Study
from mlestat.results.summary import Summary

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
REFERENCE = (ROOT / "docs" / "reference.md").read_text("utf-8")
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)

# For each section of the reference, the class that it describes and the members that only the package calls.
CLASSES = {
    "Fit": (GroupedFit, {"assemble", "solve"}),
    "Bootstrap": (Bootstrap, {"run"}),
    "Study": (Study, set()),
    "Test": (TestResult, {"brief", "chi_square"}),
    "Table": (Summary, set()),
    "Design": (
        Design,
        {"coding", "evaluate", "find_column", "frame_columns", "require_coded_as", "require_finite", *dir(dict)},
    ),
    "Support": (ml.Support, set()),
}

each_page = pytest.mark.parametrize("page", [ROOT / "README.md", *MANUAL], ids=lambda p: p.relative_to(ROOT).as_posix())


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose(page), re.M)
    }


def names_in_code(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]*)`", text))))


@each_page
@pytest.mark.slow
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in FENCE.finditer(text):
        if block[1] == "python":
            lines_before = "\n" * text.count("\n", 0, block.start(2))  # so that a traceback shows the page's line
            exec(compile(lines_before + block[2], str(page), "exec"), namespace)
    plt.close("all")


@each_page
def test_the_links_resolve(page):
    resolves = lambda path, anchor: path.exists() and (not anchor or anchor in anchors(path))
    assert [link for link in links(page) if not resolves(*link)] == []


def test_the_index_leads_to_every_page_and_notebook():
    index = ROOT / "docs" / "README.md"
    assert {*MANUAL, *ROOT.glob("notebooks/*.ipynb")} - {index, *(path for path, _ in links(index))} == set()


def test_the_reference_has_every_public_name_and_no_other():
    assert set(re.findall(r"`ml\.(\w+)", REFERENCE)) == set(ml.__all__)
    modules = [module for name in ml.__all__ if inspect.ismodule(module := getattr(ml, name))]
    assert {name for module in modules for name in module.__all__} - names_in_code(REFERENCE) == set()


def test_the_reference_has_every_argument():
    functions = [function for name in ml.__all__ if inspect.isfunction(function := getattr(ml, name))]
    arguments = {name for function in functions for name in inspect.signature(function).parameters}
    assert arguments - names_in_code(REFERENCE) == set()


@pytest.mark.parametrize("title", CLASSES)
def test_the_reference_has_every_member(title):
    kind, internal = CLASSES[title]
    section = REFERENCE.split(f"\n## {title}\n")[1].split("\n## ")[0]
    members = {name for name in [*dir(kind), *inspect.get_annotations(kind)] if not name.startswith("_")}
    assert members - internal - names_in_code(section) == set()
