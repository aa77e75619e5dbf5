"""Finds the packages and builds the native code. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-Wall",
    "-Wextra",
    "-fvisibility=hidden",
    # Fused multiply-adds would make the result depend on the instruction set.
    "-ffp-contract=off",
]


def files(pattern: str) -> list[str]:
    return sorted(map(str, Path().glob(pattern)))


def library(name: str, folder: str) -> Extension:
    return Extension(
        name,
        sources=files(f"{folder}/*.cc"),
        depends=files(f"{folder}/*.h")
        + files("collectives/include/*.h")
        + files("plugins/ccl/*.h"),
        include_dirs=["collectives/include", "plugins/ccl"],
        extra_compile_args=FLAGS,
        libraries=["dl", "pthread"],
        language="c++",
    )


class BuildPlainLibraries(build_ext):
    """The libraries are loaded with ctypes, so their names carry no Python version."""

    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", "/") + ".so"


class WheelForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=[
        *find_packages(include=["collectives*", "devices*", "rankwise*"]),
        "rankwise_plugins",
        *(f"rankwise_plugins.{name}" for name in find_packages("plugins")),
    ],
    ext_modules=[
        library("collectives.libcore", "collectives/native"),
        *(
            library(f"rankwise_plugins.{vendor}.libcalls", f"plugins/{vendor}/native")
            for vendor in ("cuda", "gaudi", "xpu")
        ),
    ],
    cmdclass={"build_ext": BuildPlainLibraries, "bdist_wheel": WheelForEveryPython},
)
