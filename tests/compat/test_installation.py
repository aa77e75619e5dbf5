import shutil
import sys
from pathlib import Path

import byteps
import horovod
import pytest
from simulator.machines import add_distribution
from support.jobs import REPOSITORY, run

pytestmark = pytest.mark.once

LAYERS = pytest.mark.parametrize(
    ("name", "project"), [("horovod", "Horovod"), ("byteps", "BytePS")]
)


def imported(name, site="", *flags):
    source = f"import {name}, sys; assert 'tensorflow' not in sys.modules"
    return run([sys.executable, *flags, "-c", source], env={"PYTHONPATH": str(site)})


@pytest.fixture
def site(tmp_path):
    """A folder that the layers are installed in."""
    for layer in (byteps, horovod):
        shutil.copytree(Path(layer.__file__).parent, tmp_path / layer.__name__)
    return tmp_path


def test_a_clean_install_says_nothing():
    assert imported("byteps, horovod").succeeded() == ""


@LAYERS
def test_the_real_one_in_the_same_folder_is_an_error(name, project, site):
    add_distribution(site, name, "0.2.4")
    output = imported(name, site).failed()
    assert f"{project} 0.2.4 and rankwise-{name} are both installed" in output
    assert f"pip uninstall {name} rankwise-{name}" in output


@LAYERS
def test_the_real_one_elsewhere_is_a_warning(name, project, tmp_path):
    add_distribution(tmp_path, name, "0.2.4")
    assert f"{project} 0.2.4 is installed in {tmp_path}" in imported(name, tmp_path).succeeded()


@pytest.mark.parametrize("name", ["horovod", "byteps"])
def test_without_rankwise(name, site):
    assert "rankwise-horovod needs Rankwise" in imported(name, site, "-S").failed()


def test_byteps_without_the_horovod_layer_or_beside_the_real_horovod(site):
    shutil.rmtree(site / "horovod")
    output = imported("byteps", site, "-S").failed()
    assert "rankwise-byteps needs rankwise-horovod" in output
    assert "pip install ./compat ./compat/byteps" in output
    assert "real Horovod" not in output

    (site / "horovod").mkdir()
    (site / "horovod/__init__.py").write_text("raise SystemExit('The real one was imported.')")
    assert "Uninstall the real Horovod first" in imported("byteps", site, "-S").failed()


def test_byteps_beside_another_release_of_the_horovod_layer(tmp_path):
    add_distribution(tmp_path, "rankwise-horovod", "0.0.9")
    assert "cannot use rankwise-horovod 0.0.9" in imported("byteps", tmp_path).failed()


@pytest.mark.parametrize("folder", ["compat", "compat/byteps"])
def test_a_layer_has_rankwise_s_version_and_fetches_none_from_a_registry(folder):
    tomllib = pytest.importorskip("tomllib")
    project, rankwise = (
        tomllib.loads((REPOSITORY / each / "pyproject.toml").read_text())["project"]
        for each in (folder, ".")
    )
    wanted = str([project["dependencies"], project.get("optional-dependencies")]).lower()
    assert [name for name in ("rankwise", "horovod", "byteps") if name in wanted] == []
    assert project["version"] == rankwise["version"]
