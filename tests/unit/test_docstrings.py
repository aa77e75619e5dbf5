"""Public calls say what they do and what they take, and the examples are plain Python."""

import ast
import inspect
import re
import textwrap
from importlib import import_module

from support.jobs import REPOSITORY
from support.public import MODULES

LAYERS_MODULES = (
    "byteps.keras",
    "byteps.keras.callbacks",
    "byteps.tensorflow",
    "byteps.tensorflow.keras",
    "byteps.tensorflow.keras.callbacks",
    "horovod",
    "horovod.common.exceptions",
    "horovod.keras",
    "horovod.keras.callbacks",
    "horovod.runner",
    "horovod.tensorflow",
    "horovod.tensorflow.compression",
    "horovod.tensorflow.keras",
    "horovod.tensorflow.keras.callbacks",
    "horovod.tensorflow.mpi_ops",
)
PACKAGES = ("byteps", "collectives", "devices", "horovod", "rankwise")
FOLDERS = ("collectives", "compat/byteps/byteps", "compat/horovod", "devices", "rankwise")


def is_ours(value):
    return value.__module__.partition(".")[0] in PACKAGES


def exported(module):
    """The names in `__all__`, or else those that the module defines without an underscore."""
    return getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]


def methods(kind):
    """A class's public methods. An override is left out, since its base describes it."""
    for name, value in inspect.getmembers(kind, inspect.isfunction):
        is_override = sum(name in vars(base) for base in kind.__mro__) > 1
        if not name.startswith("_") and is_ours(value) and not is_override:
            yield name, value


def public_calls():
    """Every public function, class and method, by its full name."""
    calls = {}
    for module in (*MODULES, *map(import_module, LAYERS_MODULES)):
        for short in exported(module):
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            if inspect.isfunction(value) or inspect.isclass(value):
                calls[name] = value
            if inspect.isclass(value):
                calls |= {f"{name}.{each}": method for each, method in methods(value)}
    return calls


def parameters(call):
    function = call.__init__ if inspect.isclass(call) else call
    if not inspect.isfunction(function):  # a class without a constructor of its own
        return []
    return [name for name in inspect.signature(function).parameters if name != "self"]


def described(name, calls):
    """The names that a docstring lists under `Args:` or quotes, and those of a call it defers to.

    It defers with "arguments are as for `other`", which is a full name or one in the same module.
    """
    text = inspect.cleandoc(calls[name].__doc__ or "").partition("Example:")[0]
    listed = re.findall(r"^    ([\w*, ]+):", text, re.MULTILINE) + re.findall(r"`(\w+)[`=]", text)
    names = set(re.findall(r"\w+", " ".join(listed)))
    for other in re.findall(r"arguments are as for\s`([\w.]+)`", text):
        names |= described(other if other in calls else f"{name.rpartition('.')[0]}.{other}", calls)
    return names


def test_public_calls_describe_themselves_and_their_parameters():
    calls = public_calls()
    assert [name for name, value in calls.items() if not value.__doc__] == []
    missing = [
        f"{name}({parameter})"
        for name, value in calls.items()
        # Rankwise's own classes may describe their fields one by one, in the class's body.
        if inspect.isfunction(value) or name.startswith(("byteps.", "horovod."))
        for parameter in parameters(value)
        if parameter not in described(name, calls)
    ]
    assert missing == []


def docstrings():
    for folder in FOLDERS:
        for path in (REPOSITORY / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                    yield f"{path}: {getattr(node, 'name', '')}", ast.get_docstring(node) or ""


def test_examples_are_plain_python():
    examples = 0
    for place, text in docstrings():
        assert ">>>" not in text, place
        for block in re.findall(r"^Example:((?:\n(?: .*)?)*)", text, re.MULTILINE):
            assert ast.parse(textwrap.dedent(block), place).body, place
            examples += 1
    assert examples
