"""Runs the examples. The Python blocks of a page make one program."""

import doctest
import re
from pathlib import Path

import pytest

import jaxbn
from tests.helpers import assert_finite

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MARKS = {"nnx.md": pytest.mark.nnx, "porting.md": pytest.mark.peers}
MARKS |= dict.fromkeys(["frameworks.md", "quantizing.md"], pytest.mark.peers)


def program(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize(
    "page", [pytest.param(p, id=p.name, marks=MARKS.get(p.name, ())) for p in PAGES if program(p)]
)
def test_page(page, request, tmp_path, monkeypatch):
    if page.name == "nnx.md":
        request.getfixturevalue("nnx")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    exec(compile(program(page), page.name, "exec"), names)
    assert_finite({name: names.get(name) for name in ("y", "state", "updates", "variables")})


@pytest.mark.parametrize(
    "public", [jaxbn.batch_norm, jaxbn.BatchNorm, jaxbn.merge, jaxbn.fuse, jaxbn.explain]
)
def test_docstring(public):
    test = doctest.DocTestParser().get_doctest(public.__doc__, {}, public.__name__, None, 0)
    results = doctest.DocTestRunner().run(test)
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.nnx
@pytest.mark.usefixtures("nnx")
def test_the_reference_lists_every_public_name():
    table = (ROOT / "docs/reference.md").read_text().split("\n## ")[1]
    public = {*jaxbn.__all__, *(f"nnx.{name}" for name in jaxbn.nnx.__all__)}
    assert set(re.findall(r"`(.+?)`", table)) - {"jaxbn"} == public
