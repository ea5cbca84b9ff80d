"""Runs the examples. The Python blocks of a page make one program."""

import doctest
import inspect
import operator
import re
from pathlib import Path

import pytest

import jaxbn
from tests.helpers import assert_finite

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
MARKS = {"nnx.md": pytest.mark.nnx, "porting.md": pytest.mark.peers}
MARKS |= dict.fromkeys(["frameworks.md", "quantizing.md"], pytest.mark.peers)


def program(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize(
    "page", [pytest.param(p, id=p.name, marks=MARKS.get(p.name, ())) for p in PAGES if program(p)]
)
def test_page(page, request, tmp_path, monkeypatch, capsys):
    if page.name == "nnx.md":
        request.getfixturevalue("nnx")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    exec(compile(program(page), page.name, "exec"), names)
    assert_finite({name: names.get(name) for name in ("y", "state", "updates", "variables")})
    if page.name in ("README.md", "fusing.md"):  # they show what they print
        assert f"```text\n{capsys.readouterr().out}```" in page.read_text()


NNX_NAMES = re.findall(r"`(nnx\.\w+)`", (ROOT / "docs/reference.md").read_text().split("\n## ")[1])


@pytest.fixture(
    params=[
        *(
            pytest.param(n, marks=[pytest.mark.kernel] * (n == "load_kernel"))
            for n in jaxbn.__all__
        ),
        *(pytest.param(name, marks=pytest.mark.nnx) for name in NNX_NAMES),
    ]
)
def public(request):
    if request.param in NNX_NAMES:
        request.getfixturevalue("nnx")
    return operator.attrgetter(request.param)(jaxbn)


def test_each_public_name_has_an_example_that_runs(public):
    test = doctest.DocTestParser().get_doctest(public.__doc__, {}, public.__name__, None, 0)
    results = doctest.DocTestRunner().run(test)
    assert results.attempted
    assert not results.failed


def test_each_public_name_documents_each_argument(public):
    for each in (public, vars(public).get("__call__")):
        if each:
            labels = " ".join(re.findall(r"^ +([\w*, ]+): ", each.__doc__, re.M))
            arguments = inspect.signature(vars(each).get("__init__", each)).parameters.keys() - {
                "self",
                "parent",
                "name",
            }
            assert arguments <= set(re.findall(r"\w+", labels))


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
