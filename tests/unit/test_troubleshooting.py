import re

import pytest
from support.jobs import REPOSITORY

HEADINGS = re.findall(r"^### `(.+)`$", (REPOSITORY / "docs/troubleshooting.md").read_text(), re.M)
FROM_TENSORFLOW = {"oneDNN supports DT_HALF only on platforms with AVX-512"}
SOURCE = "".join(
    re.sub(r'"\s*\n\s*f?"', "", path.read_text())  # joins the halves of wrapped strings
    for folder in ("devices", "collectives", "rankwise", "compat/horovod", "compat/byteps/byteps")
    for path in (REPOSITORY / folder).rglob("*")
    if path.suffix in (".py", ".cc")
)


def test_the_page_has_headings():
    assert len(HEADINGS) > 10


@pytest.mark.parametrize("heading", [each for each in HEADINGS if each not in FROM_TENSORFLOW])
def test_each_heading_is_the_text_of_an_error(heading):
    for part in re.split(r"…(?: s )?", heading):
        assert part.strip(" :") in SOURCE
