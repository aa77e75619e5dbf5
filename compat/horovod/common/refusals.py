"""Features of Horovod that Rankwise lacks. Their names can be imported, and fail when used."""

from typing import Any, NoReturn

_INSTEAD = {
    "The tf.data service": "Give each rank its part with dataset.shard(hvd.size(), hvd.rank()).",
}


def refusal(feature: str, used: str = "") -> str:
    subject = f"{feature} ({used})" if used else feature
    return f"{subject} is not supported by rankwise-horovod. {_INSTEAD[feature]}"


def refused(feature: str, name: str) -> Any:
    """A placeholder for the function or class `name`. Scripts may subclass it, but not call it."""

    def refuse(cls: type, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(refusal(feature, name))

    return type(name.rpartition(".")[2], (), {"__new__": refuse, "__doc__": refusal(feature)})
