"""Who may import whom, as docs/architecture.md lists it."""

import ast

import pytest
from support.jobs import REPOSITORY

PACKAGES = {"devices", "collectives", "rankwise_plugins", "rankwise", "horovod"}
VENDOR_LIBRARIES = {"pynvml", "habana_frameworks", "intel_extension_for_tensorflow"}
ALLOWED = {
    "devices": {"devices"},
    "collectives": {"devices", "collectives"},
    "plugins": {"devices", "collectives", *VENDOR_LIBRARIES},
    "rankwise": {"devices", "collectives", "rankwise"},
    "compat/horovod": {"devices", "collectives", "horovod"},
}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("folder", ALLOWED)
def test_imports(folder):
    forbidden = (PACKAGES | VENDOR_LIBRARIES) - ALLOWED[folder]
    sources = list((REPOSITORY / folder).rglob("*.py"))
    assert sources
    assert not {
        f"{path.relative_to(REPOSITORY)} imports {package}"
        for path in sources
        for package in forbidden.intersection(imported_packages(path))
    }
