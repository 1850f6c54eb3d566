"""The examples in the README, the manual and the docstrings run, and their links lead somewhere."""

import doctest
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import pallas_ops
from tests.support import api_page

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda p: p.name)
def test_examples_run(page):
    text, scope = page.read_text(), {}
    with jax.numpy_rank_promotion("allow"):
        for example in EXAMPLE.finditer(text):
            lines_before = "\n" * text.count("\n", 0, example.start(1))
            exec(compile(lines_before + example[1], str(page), "exec"), scope)


def test_the_api_reference_is_current():
    assert api_page.PATH.read_text() == api_page.text(), "Run python -m tests.support.api_page"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", EXAMPLE.sub("", page.read_text())):
        target = page.parent / (name or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


@pytest.mark.parametrize(
    "name",
    [
        "accelerate",
        "adam",
        "adamw",
        "adaptive_avg_pool2d",
        "adaptive_max_pool2d",
        "associative_scan",
        "avg_pool",
        "causal_conv1d",
        "chain",
        "conv2d",
        "conv_general_dilated",
        "explain",
        "max_pool",
        "options",
        "partition",
        "scan",
    ],
)
def test_docstring_examples(name):
    function = getattr(pallas_ops, name)
    (examples,) = doctest.DocTestFinder().find(
        function, globs={"jax": jax, "jnp": jnp, "pallas_ops": pallas_ops, name: function}
    )
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed
