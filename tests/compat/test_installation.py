import shutil
import sys
from pathlib import Path

import horovod
import pytest
from simulator.machines import add_distribution
from support.jobs import REPOSITORY, run

pytestmark = pytest.mark.once

IMPORT = [sys.executable, "-c", "import horovod, sys; assert 'tensorflow' not in sys.modules"]


@pytest.fixture
def site(tmp_path):
    """A folder that the layer is installed in."""
    shutil.copytree(Path(horovod.__file__).parent, tmp_path / "horovod")
    return tmp_path


def test_a_clean_install_says_nothing():
    assert run(IMPORT).succeeded() == ""


def test_a_real_horovod_in_the_same_folder_is_an_error(site):
    add_distribution(site, "horovod", "0.27.0")
    output = run(IMPORT, env={"PYTHONPATH": str(site)}).failed()
    assert "Horovod 0.27.0 and rankwise-horovod are both installed" in output
    assert "pip uninstall horovod rankwise-horovod" in output


def test_a_real_horovod_elsewhere_is_a_warning(tmp_path):
    add_distribution(tmp_path, "horovod", "0.27.0")
    output = run(IMPORT, env={"PYTHONPATH": str(tmp_path)}).succeeded()
    assert f"Horovod 0.27.0 is installed in {tmp_path}" in output


def test_without_rankwise(site):
    output = run([sys.executable, "-S", *IMPORT[1:]], env={"PYTHONPATH": str(site)}).failed()
    assert "rankwise-horovod needs Rankwise" in output


def test_installing_fetches_no_rankwise_from_a_registry():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((REPOSITORY / "compat/pyproject.toml").read_text())["project"]
    wanted = [project["dependencies"], project.get("optional-dependencies")]
    assert "rankwise" not in str(wanted).lower()
