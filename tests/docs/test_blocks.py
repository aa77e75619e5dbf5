"""Every block of the manual is run, read by the code that it is meant for, or is no code."""

import ast
import os
import re
from pathlib import Path

import pytest
from docs.pages import BLOCKS, PAGES, blocks, prose
from support.jobs import REPOSITORY, run
from support.suites import cases

import collectives
from rankwise.run.hosts import Host, read_hostfile

SHOWN_ONLY = ("", "text", "mermaid")  # output and diagrams
CHECKED = ("python", "sh", "cpp", "toml", "hostfile")  # `sh` in test_commands.py

GIVEN_IN_CPP = """
#include "rankwise_transport.h"
struct MyCalls {
  explicit MyCalls(int rank);
  using Method = void(const rankwise::Transfer&);
  Method allreduce, reducescatter, broadcast, allgather, alltoall;
};
"""


@cases("manual")
def test_a_python_block_on_two_ranks(case):
    case.run(2)


def test_no_block_is_overlooked():
    assert not [page for page in PAGES if re.search("```|~~~", prose(page))]
    assert not [str(block) for block in BLOCKS if block.language not in SHOWN_ONLY + CHECKED]
    assert all(map(blocks, CHECKED))


@pytest.mark.parametrize("block", blocks(*SHOWN_ONLY), ids=str)
def test_what_is_only_shown_is_no_code(block):
    command = (
        r"^(\$ |(\w+=\S+ )*(rankwise (run|doctor|bench)|horovodrun|bpslaunch|make|pip|python) )"
    )
    assert not re.search(command, block.text, re.M), "Mark it as sh."
    with pytest.raises(SyntaxError):
        ast.parse(block.text)


@pytest.mark.once
@pytest.mark.parametrize("block", blocks("cpp"), ids=str)
def test_cpp_compiles_against_the_installed_header(block, tmp_path):
    (source := tmp_path / "block.cc").write_text(GIVEN_IN_CPP + block.text)
    include = Path(collectives.__file__).with_name("include")
    compiler = os.environ.get("CXX", "c++")
    run([compiler, "-std=c++17", "-fsyntax-only", "-I", include, source]).succeeded()


@pytest.mark.parametrize("block", blocks("toml"), ids=str)
def test_toml_comes_from_the_example_plugin(block):
    example = (REPOSITORY / "examples/plugin/pyproject.toml").read_text()
    for table in block.text.split("\n\n"):
        assert table.strip() in example


def test_the_host_file(tmp_path):
    [block] = [block for block in blocks("hostfile") if "hosts.md" in str(block)]
    (tmp_path / "hosts").write_text(block.text)
    expected = (Host("gpu01", 4), Host("gpu02", 4), Host("gpu03", 4), Host("gpu04", 2, "me"))
    assert read_hostfile(tmp_path / "hosts").hosts == expected
