import os

import pytest
from docs.pages import PAGES, anchors, links
from support.jobs import REPOSITORY

pytestmark = pytest.mark.once


def target_of(page, link):
    path, _, anchor = link.partition("#")
    return os.path.normpath(f"{page}/../{path}") if path else page, anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    for link in links(page):
        if "://" not in link:
            target, anchor = target_of(page, link)
            assert (REPOSITORY / target).exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_every_page():
    linked = {target_of("README.md", link)[0] for link in links("README.md")}
    assert {page for page in PAGES if page.startswith("docs/")} <= linked
