"""The manual's commands, as the real programs read them. No job starts, so no host is contacted."""

import os
import re
import shlex
import subprocess
import sys
from functools import cache
from importlib.metadata import metadata
from itertools import takewhile
from pathlib import Path

import click
import pytest
from docs.pages import PAGES, blocks, inline_code
from support.jobs import RANKWISE, REPOSITORY, run, with_entry_points

from rankwise.cli import main

pytestmark = pytest.mark.once

NOT_OURS = {
    "export": "the shell's",
    "python": "Python's, or a script of the reader's",
    "pytest": "tests/jobs runs the suites",
    "sbatch": "tests/clusters runs it",
    "source": "the shell's",
    "srun": "tests/clusters runs it",
}
LINES = [
    pytest.param(words, id=f"{block}:{words[0]}")
    for block in blocks("sh")
    for line in block.text.replace("\\\n", " ").splitlines()
    if (words := shlex.split(line, comments=True))
]


def subcommand(name):
    command = main.get_command(click.Context(main), name)
    assert command, f"There is no `rankwise {name}`."
    return command


def options_of(name):
    options = [each for each in subcommand(name).params if isinstance(each, click.Option)]
    return [[*each.opts, *each.secondary_opts] for each in options if not each.hidden]


def flags_in(code):
    """`--[no-]bind` is both `--bind` and `--no-bind`."""
    words = re.findall(r"(?<!\S)-[\w\[\]-]+", code)
    return {word.replace("[no-]", choice) for word in words for choice in ("", "no-")}


def check_rankwise(arguments, env):
    name, *rest = arguments
    parsed = subcommand(name).make_context(name, list(rest)).params
    if name == "run":
        assert "mpiexec" in run([RANKWISE, "run", "--dry-run", *rest], env=env).succeeded()
        check(parsed["command"], env)


def check_horovodrun(arguments, env):
    from horovod.runner.flags import parse
    from horovod.runner.launch import translate

    check_rankwise(["run", *translate(parse(arguments), {})], env)


def check_bpslaunch(arguments, env):
    from byteps.launcher.launch import plan

    assert plan(arguments, env).command[-len(arguments) :] == tuple(arguments)


@cache
def make_knows(*arguments):
    # Without the flags of the make that runs these tests.
    environment = {"PATH": os.environ["PATH"]}
    command = ["make", "--dry-run", *arguments]
    return subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, timeout=60)


def check_make(arguments, env=None):
    assert make_knows(*arguments).returncode == 0, make_knows(*arguments).stderr
    for variable in re.findall(r"(\w+)=", " ".join(arguments)):
        assert f"$({variable}" in (REPOSITORY / "Makefile").read_text()


def check_pip(arguments, env=None):
    """`make test-packaging` installs for real."""
    project = metadata("rankwise")
    for word in arguments:
        for extras in re.findall(r"\[(.+)\]", word):
            assert set(extras.split(",")) <= set(project.get_all("Provides-Extra"))
        if word.startswith("."):
            assert (REPOSITORY / word.partition("[")[0] / "pyproject.toml").exists()
        if re.search(r"\.whl|\.tar\.gz", word):
            assert f"rankwise-{project['Version']}" in word
        if "==" in word:
            assert word in [each.partition(";")[0] for each in project.get_all("Requires-Dist")]
        assert not re.fullmatch(r"rankwise[\w-]*(\[.*\])?", word), "No registry holds Rankwise."


def check_our_pytest(arguments, env):
    """It fails if the arguments select no test."""
    run([sys.executable, "-m", "pytest", "--collect-only", *arguments], cwd=REPOSITORY).succeeded()


CHECKS = {
    ".venv/bin/pytest": check_our_pytest,
    "rankwise": check_rankwise,
    "horovodrun": check_horovodrun,
    "bpslaunch": check_bpslaunch,
    "make": check_make,
    "pip": check_pip,
}


def check(words, env):
    assignments = list(takewhile(lambda word: re.match(r"\w+=", word), words))
    program, *arguments = words[len(assignments) :]
    if program not in NOT_OURS:
        assert program in CHECKS, f"Add `{program}` to CHECKS, or with a reason to NOT_OURS."
        CHECKS[program](arguments, env | dict(word.split("=", 1) for word in assignments))
    for word in arguments:
        if word.startswith(("examples/", "benchmarks/", "tests/")):
            assert (REPOSITORY / word.partition("::")[0]).exists()


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    """An activated environment that has the example plugin's transport."""
    plugin = "[rankwise.transports]\npickle = example_plugin:PickleTransport"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return with_entry_points(tmp_path_factory.mktemp("site"), plugin) | {"PATH": path}


@pytest.mark.parametrize("words", LINES)
def test_a_line_of_a_shell_block(words, env):
    check(words, env)


@pytest.mark.parametrize("page", PAGES)
def test_commands_within_the_text(page):
    for code in inline_code(page):
        program, *arguments = code.split()
        if program == "rankwise" and arguments:
            assert flags_in(code) <= {flag for each in options_of(arguments[0]) for flag in each}
        elif program in ("make", "pip") and arguments and not re.search("[<*…]", code):
            CHECKS[program](shlex.split(code)[1:])


@pytest.mark.parametrize(
    ("name", "page"),
    [("run", "docs/clusters.md"), ("doctor", "docs/tools.md"), ("bench", "docs/tools.md")],
)
def test_the_tables_of_options(name, page):
    section = PAGES[page].partition(f"\n## `rankwise {name}`\n")[2].partition("\n#")[0]
    first_cells = re.findall(r"^\| (`-.*?) \| ", section, re.M)
    listed = flags_in(" ".join(first_cells).replace("`", " "))
    options = options_of(name)
    assert listed <= {flag for each in options for flag in each}
    assert not [each for each in options if listed.isdisjoint(each)]
