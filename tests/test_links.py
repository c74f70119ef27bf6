"""Each relative link of the README and the manual leads somewhere, and each page can be found."""

import pkgutil
import re

import pytest
import yaml

from tests.commands import ROOT

MANUAL = sorted((ROOT / "docs").glob("*.md"))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def relative_links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not anchor or not target.exists():
        return target.exists()
    if target.name == "api.md" and "." in anchor:  # `make docs` makes an anchor of each object's full name
        return pkgutil.resolve_name(anchor) is not None
    return anchor in anchors(target)


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=lambda page: page.name)
def test_each_link_and_anchor_resolves(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


def test_each_page_is_in_the_readme_and_in_the_sites_menu():
    home, *sections = yaml.safe_load((ROOT / "mkdocs.yml").read_text(encoding="utf-8"))["nav"]
    in_menu = [name for section in sections for names in section.values() for name in names]
    assert sorted([home, *in_menu]) == [page.name for page in MANUAL]
    assert {f"docs/{name}" for name in in_menu} <= set(relative_links(ROOT / "README.md"))
