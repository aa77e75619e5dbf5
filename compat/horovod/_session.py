"""What the layer does differently in the graph of a TensorFlow 1 Session."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import tensorflow as tf


def in_session_graph() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()


@contextmanager
def call_name(
    name: str | None, function: str, value: Any, ignore_scope: bool = False
) -> Iterator[str | None]:
    """Yields the name to give Rankwise for a call of `function` on `value`.

    Eagerly and in a `tf.function`, Rankwise matches calls by order. The script's name is passed on,
    so that ranks which call in different orders get an error and not a wrong sum.

    In a Session both match by name. Horovod uses the op's name, which is the script's or else the
    input's, made unique within its scope. Entering a name scope has the same effect.
    """
    if not in_session_graph():
        yield name
        return
    graph = tf.compat.v1.get_default_graph()
    if name is None:
        name = f"{function}_{value.name}" if hasattr(value, "name") else function
    with graph.name_scope(None) if ignore_scope else nullcontext(), name_scope(name):
        yield None


def name_scope(name: str) -> Any:
    """A name scope of the Session's graph, from any text."""
    valid = "Horovod_" + re.sub(r"\W", "_", name, flags=re.ASCII)
    return tf.compat.v1.get_default_graph().name_scope(valid)


def evaluated(result: Any) -> Any:
    """The value of `result`. In a Session graph, Keras's session computes it at once."""
    if not in_session_graph():
        return result
    return tf.compat.v1.keras.backend.get_session().run(result)


def read(variable: Any) -> float:
    if in_session_graph():
        return float(tf.compat.v1.keras.backend.get_value(variable))
    return float(tf.convert_to_tensor(variable))


def write(variable: Any, value: float) -> None:
    if in_session_graph():
        tf.compat.v1.keras.backend.set_value(variable, value)
    else:
        variable.assign(value)
