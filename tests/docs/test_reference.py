"""The reference pages against the code."""

import inspect
import pkgutil
import re
from dataclasses import fields
from importlib import import_module

import pytest
from docs.pages import PAGES, inline_code
from support.jobs import REPOSITORY

import collectives
import devices
from devices.restarts import ATTEMPT_VARIABLE
from devices.settings import VARIABLES, Settings, read_settings

pytestmark = pytest.mark.once

PACKAGES = ["devices", "collectives", "collectives.training"]


def section(package):
    return PAGES["docs/api.md"].partition(f"\n## `{package}`\n")[2].partition("\n## ")[0]


def entries(package):
    """The code in the first column of the package's tables of names."""
    tables = re.findall(r"^\| Name \|.*?\n\n", section(package) + "\n", re.M | re.S)
    cells = re.findall(r"^\| (`.*?) \| ", "".join(tables), re.M)
    found = re.findall(r"`(?:with )?(\w+)(\(.*?\))?:?`", " ".join(cells))
    return dict(found)


@pytest.mark.parametrize("package", PACKAGES)
def test_the_api_page_has_every_public_name_and_no_other(package):
    assert sorted(entries(package)) == sorted(import_module(package).__all__)


@pytest.mark.parametrize("package", ["devices", "collectives"])
def test_signatures(package):
    module = import_module(package)
    for name, parameters in entries(package).items():
        if inspect.isfunction(function := getattr(module, name)):
            scope = {}
            exec(f"def documented{parameters}: ...", scope)
            assert described(scope["documented"]) == described(function), name


def described(function):
    """The page names `group` and `name` once for all operations."""
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in parameters if p.name not in ("group", "name")]


@pytest.mark.parametrize("cls", [devices.Context, devices.Device, collectives.Group])
def test_attributes(cls):
    [row] = re.findall(rf"^\| `{cls.__name__}` \|.*", PAGES["docs/api.md"], re.M)
    names = [each.name for each in fields(cls)] if cls is devices.Device else vars(cls)
    assert {name for name in names if not name.startswith("_")} <= set(re.findall(r"`(\w+)", row))


@pytest.mark.parametrize("page", PAGES)
def test_dotted_names_exist(page):
    for code in inline_code(page):
        found = re.match(r"(devices|collectives|training|rankwise)((?:\.\w+)+)(\(|$)", code)
        if found and not code.endswith((".py", ".md", ".transports", ".backends")):
            root = "collectives.training" if found[1] == "training" else found[1]
            assert pkgutil.resolve_name(root + found[2]) is not None


def test_the_distributions_the_changelog_and_the_manual_have_one_version():
    projects = [REPOSITORY / each for each in (".", "compat", "compat/byteps", "plugins/xpu/shim")]
    texts = [(project / "pyproject.toml").read_text() for project in projects]
    versions = {re.findall(r'^version = "(.+)"$', text, re.M)[0] for text in texts}
    versions.add(re.findall(r"^## (\d.*)$", (REPOSITORY / "CHANGELOG.md").read_text(), re.M)[0])
    versions.update(re.findall(r"rankwise-(\d[^-]*)-py3", PAGES["docs/install.md"]))
    assert len(versions) == 1


def test_every_variable_has_a_row_with_its_default():
    rows = re.findall(
        r"^\| `(RANKWISE_\w+)` \|(.*?)\|.*\|(.*)\|$", PAGES["docs/variables.md"], re.M
    )
    listed = [[name, *re.findall(r"HOROVOD_\w+", also)] for name, _, also in rows]
    assert sorted(listed) == sorted(map(list, VARIABLES.values()))
    assert read_settings({name: default.strip(" `") for name, default, _ in rows}) == Settings()


@pytest.mark.parametrize("page", PAGES)
def test_no_page_names_an_unknown_variable(page):
    known = {name for variables in VARIABLES.values() for name in variables}
    header = "".join(path.read_text() for path in REPOSITORY.glob("collectives/include/*.h"))
    macros = set(re.findall(r"#define (\w+)", header))
    assert set(re.findall(r"(?<!\w)RANKWISE_\w+", PAGES[page])) <= known | macros | {
        ATTEMPT_VARIABLE
    }
