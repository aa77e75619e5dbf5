"""Finds the packages and builds the native code. Everything else is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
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
# Most of a small file's compile time goes to the standard library's templates, so files are
# compiled in batches, each as one unit. Their file-local names must therefore differ.
BATCH_SIZE = 10
# It takes as long as a batch, and which of its loops are vectorised must not depend on other files.
COMPILED_ALONE = {"collectives/native/kernels.cc"}


def files(pattern: str) -> list[str]:
    return sorted(map(str, Path().glob(pattern)))


def library(name: str, folder: str) -> Extension:
    return Extension(
        name,
        sources=files(f"{folder}/*.cc"),
        include_dirs=["collectives/include", "plugins/ccl"],
        extra_compile_args=FLAGS,
        libraries=["dl", "pthread"],
        language="c++",
    )


def batches(sources: list[str]) -> list[list[str]]:
    alone = [[source] for source in sources if source in COMPILED_ALONE]
    rest = [source for source in sources if source not in COMPILED_ALONE]
    return alone + [rest[start : start + BATCH_SIZE] for start in range(0, len(rest), BATCH_SIZE)]


class BuildPlainLibraries(build_ext):
    """Builds on every core. The libraries are loaded with ctypes, and need no Python headers."""

    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", "/") + ".so"

    def build_extensions(self) -> None:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = [
                [pool.submit(self.compile_batch, each, batch) for batch in batches(each.sources)]
                for each in self.extensions
            ]
        for extension, futures in zip(self.extensions, objects, strict=True):
            self.compiler.link_shared_object(
                [future.result() for future in futures],
                self.get_ext_fullpath(extension.name),
                libraries=extension.libraries,
                target_lang=extension.language,
            )

    def compile_batch(self, extension: Extension, sources: list[str]) -> str:
        unit = Path(self.build_temp, f"{extension.name}.{Path(sources[0]).name}")
        unit.parent.mkdir(parents=True, exist_ok=True)
        unit.write_text("".join(f'#include "{source}"\n' for source in sources))
        [compiled] = self.compiler.compile(
            [str(unit)],
            output_dir=self.build_temp,
            include_dirs=[".", *extension.include_dirs],
            extra_postargs=extension.extra_compile_args,
        )
        return compiled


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
