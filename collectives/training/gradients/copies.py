"""Keeps the copies of a distributed optimizer distributed.

The optimizer has its plain class, so Keras would make every copy a plain one, which trains apart in
silence. Instead its config carries the way in which it was distributed, as do `copy` and `pickle`.
Whatever is written as text or as a saved model stays plain, and so loads without Rankwise.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import devices

from ..keras import patches
from ..keras.internals import held_optimizers, innermost, is_optimizer, set_untracked
from ..keras.versions import keras_of
from .options import Options

_RECIPE, _PLAIN = "_rankwise_recipe", "_rankwise_plain_attributes"
_ABSENT = object()


@dataclass(frozen=True)
class Recipe:
    """How an optimizer was distributed."""

    attach: Callable[[Any, Options], None]
    options: Options
    extend: Callable[[Any], object] | None

    def apply_to(self, optimizer: Any) -> None:
        """Distributes `optimizer`, and notes what its attributes were before."""
        if (inner := innermost(optimizer)) is not optimizer:
            replace(self, extend=None).apply_to(inner)
        before = dict(vars(optimizer))
        self.attach(optimizer, self.options)
        if self.extend:
            self.extend(optimizer)
        set_untracked(optimizer, _RECIPE, self)
        for name, function in _METHODS.items():
            set_untracked(optimizer, name, MethodType(function, optimizer))
        # A legacy optimizer's own method would copy our overrides, and `copy` now passes it over.
        set_untracked(optimizer, "__deepcopy__", None)
        changed = {
            name: before.get(name, _ABSENT)
            for name, value in vars(optimizer).items()
            if before.get(name, _ABSENT) is not value
        }
        set_untracked(optimizer, _PLAIN, changed | before.get(_PLAIN, {_PLAIN: _ABSENT}))
        patches.patch_copies(keras_of(optimizer), _construct, _copy_model)

    def pass_on_to(self, duplicate: Any) -> Any:
        """Outside a job, as when a pickle is loaded for inspection, a copy stays plain."""
        if devices.is_initialized():
            self.apply_to(duplicate)
        return duplicate

    def __deepcopy__(self, memo: object) -> "Recipe":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if (group := self.options.group) is not None:
            raise TypeError(
                f"An optimizer that is distributed over {group} cannot be pickled. Pickle its "
                "get_config() and its variables' values, and distribute the new one."
            )
        return Recipe, (self.attach, self.options, self.extend)


class _Name(str):
    """The name in a config, which is the one entry that every optimizer hands to its base class."""

    recipe: Recipe

    def __deepcopy__(self, memo: object) -> "_Name":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _get_config(optimizer: Any) -> dict[str, Any]:
    config: dict[str, Any] = type(optimizer).get_config(optimizer)
    # A loss-scale optimizer's config holds that of the optimizer inside it.
    if isinstance(config.get("name"), str) and innermost(optimizer) is optimizer:
        config["name"] = name = _Name(config["name"])
        name.recipe = vars(optimizer)[_RECIPE]
    return config


def _from_config(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Called on the optimizer and not on its class, this also serves a config from a file."""
    return vars(optimizer)[_RECIPE].pass_on_to(type(optimizer).from_config(*args, **kwargs))


def _reduce_ex(optimizer: Any, protocol: int) -> tuple[Any, ...]:
    """Has Keras copy or pickle, in its own way, a view of the optimizer without our attributes."""
    attributes = vars(optimizer) | vars(optimizer)[_PLAIN]
    plain = object.__new__(type(optimizer))
    vars(plain).update({name: each for name, each in attributes.items() if each is not _ABSENT})
    return _rebuilt, (plain, vars(optimizer)[_RECIPE])


def _rebuilt(plain: Any, recipe: Recipe) -> Any:
    return recipe.pass_on_to(copy(plain))  # `copy.copy` hands over the view itself.


_METHODS: dict[str, Callable[..., Any]] = {
    "get_config": _get_config,
    "from_config": _from_config,
    "__reduce_ex__": _reduce_ex,
}


def _construct(original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    def plain(value: Any) -> Any:
        return str(value) if isinstance(value, _Name) else value

    names = [each for each in (*args, *kwargs.values()) if isinstance(each, _Name)]
    original(optimizer, *map(plain, args), **{key: plain(each) for key, each in kwargs.items()})
    for name in names:
        name.recipe.pass_on_to(optimizer)


def _copy_model(original: Callable[..., Any], model: Any, memo: dict[int, Any]) -> Any:
    """Keras copies a model by saving and loading it."""
    duplicate = original(model, memo)
    _pass_on(getattr(model, "optimizer", None), getattr(duplicate, "optimizer", None))
    return duplicate


def _pass_on(optimizer: Any, duplicate: Any) -> None:
    if is_optimizer(optimizer) and is_optimizer(duplicate):
        if recipe := vars(optimizer).get(_RECIPE):
            recipe.pass_on_to(duplicate)
        for pair in zip(held_optimizers(optimizer), held_optimizers(duplicate), strict=False):
            _pass_on(*pair)
