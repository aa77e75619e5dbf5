"""Keeps the copies of a distributed optimizer distributed.

The optimizer has its plain class, so Keras would make every copy a plain one, which trains apart in
silence. Instead its config carries the way in which it was distributed, as do `copy` and `pickle`.
Whatever is written as text or as a saved model stays plain, and so loads without Rankwise.
"""

import sys
from collections.abc import Callable, Iterable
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
        patches.patch_copies(keras_of(optimizer), _construct, _load_config, _copy_model)

    def pass_on_to(self, duplicate: Any) -> Any:
        """Outside a job, as when a pickle is loaded for inspection, a copy stays plain."""
        if devices.is_initialized() and vars(duplicate).get(_RECIPE) is not self:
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
    """A text in a config that knows the recipe.

    The optimizer's name reaches the constructor of the base class, however the copy is made. The
    keys reach `from_config` even if a script or a subclass has replaced or dropped that name.
    """

    recipe: Recipe

    @classmethod
    def of(cls, text: Any, recipe: Recipe) -> Any:
        if not isinstance(text, str):
            return text
        name = cls(text)
        name.recipe = recipe
        return name

    def __deepcopy__(self, memo: object) -> "_Name":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _get_config(optimizer: Any) -> dict[str, Any]:
    config: dict[str, Any] = type(optimizer).get_config(optimizer)
    # A loss-scale optimizer's config holds that of the optimizer inside it.
    if innermost(optimizer) is not optimizer:
        return config
    _register_with_yaml()
    recipe = vars(optimizer)[_RECIPE]
    return {
        _Name.of(key, recipe): _Name.of(value, recipe) if key == "name" else value
        for key, value in config.items()
    }


def _register_with_yaml() -> None:
    """PyYAML, with which scripts log a config, does not take a subclass of `str` for text."""
    if module := sys.modules.get("yaml.representer"):
        for cls in (module.SafeRepresenter, module.Representer):
            cls.add_representer(_Name, lambda dumper, name: dumper.represent_str(str(name)))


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

    keywords = {plain(key): plain(each) for key, each in kwargs.items()}
    original(optimizer, *map(plain, args), **keywords)
    _follow((*args, *kwargs.values()), optimizer)


def _load_config(
    original: Callable[..., Any], cls: type, config: Any, *args: Any, **kwargs: Any
) -> Any:
    optimizer = original(cls, config, *args, **kwargs)
    _follow(config, optimizer)
    return optimizer


def _follow(texts: Iterable[Any], optimizer: Any) -> None:
    """Distributes `optimizer` if one of `texts` comes from the config of a distributed one."""
    if names := [each for each in texts if isinstance(each, _Name)]:
        names[0].recipe.pass_on_to(optimizer)


def _copy_model(original: Callable[..., Any], model: Any, *args: Any) -> Any:
    """Keras copies a model by saving and loading it."""
    duplicate = original(model, *args)
    _pass_on(getattr(model, "optimizer", None), getattr(duplicate, "optimizer", None))
    return duplicate


def _pass_on(optimizer: Any, duplicate: Any) -> None:
    if is_optimizer(optimizer) and is_optimizer(duplicate):
        if recipe := vars(optimizer).get(_RECIPE):
            recipe.pass_on_to(duplicate)
        for pair in zip(held_optimizers(optimizer), held_optimizers(duplicate), strict=False):
            _pass_on(*pair)
