"""Each layer is a distribution of its own, and may be installed beside a newer Rankwise."""

import ast

from support.jobs import REPOSITORY


def promised_by(package):
    """Read and not imported, which would bring TensorFlow into this process."""
    body = ast.parse((REPOSITORY / package / "__init__.py").read_text()).body
    [names] = (each.value for each in body if ast.unparse(each).startswith("__all__ ="))
    return ast.literal_eval(names)


PUBLIC = {
    "devices": promised_by("devices"),
    "collectives": [*promised_by("collectives"), "training"],
    "training": promised_by("collectives/training"),
}


def names_used(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield f"{node.value.id}.{node.attr}"
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if "." in alias.name)


def test_the_layers_use_only_public_names():
    used = {
        name
        for layer in ("horovod", "byteps/byteps")
        for path in (REPOSITORY / "compat" / layer).rglob("*.py")
        for name in names_used(path)
        if name.partition(".")[0] in PUBLIC
    }
    assert "collectives.allreduce" in used
    assert used - {f"{module}.{name}" for module in PUBLIC for name in PUBLIC[module]} == set()
