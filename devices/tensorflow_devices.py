"""TensorFlow's device list, as backends need to read and change it. Public, for plugins."""

from typing import Any

from .errors import ConfigurationError, describe_exception

__all__ = [
    "has_started",
    "import_tensorflow",
    "physical_devices",
    "show_only",
    "sole_visible_index",
    "too_late",
]


def too_late(goal: str) -> ConfigurationError:
    """The error to raise. `goal` completes "came too late to"."""
    return ConfigurationError(
        f"devices.initialize() came too late to {goal}: TensorFlow has already started. Move the "
        "call to just after the imports, above the first line that lists devices or makes a "
        "tensor, variable, dataset or model. If the script sets up its devices itself, use "
        "initialize(pin=False)."
    )


def has_started() -> bool:
    """Whether TensorFlow's set of devices is final."""
    import_tensorflow()
    from tensorflow.python.eager.context import context

    return context()._context_handle is not None


def physical_devices(device_type: str) -> list[Any]:
    return list(import_tensorflow().config.list_physical_devices(device_type))


def sole_visible_index(device_type: str) -> int | None:
    """The place among `physical_devices` of the one that the script left visible, if just one."""
    visible = import_tensorflow().config.get_visible_devices(device_type)
    return physical_devices(device_type).index(visible[0]) if len(visible) == 1 else None


def import_tensorflow() -> Any:
    try:
        import tensorflow
    except Exception as error:  # a vendor's plugin can fail the import with anything
        missing = isinstance(error, ModuleNotFoundError) and error.name == "tensorflow"
        fix = "Install it, say with Rankwise's `cpu` extra." if missing else "Repair its install."
        raise ConfigurationError(
            f"TensorFlow cannot be imported ({describe_exception(error)}). {fix}"
        ) from error
    return tensorflow


def show_only(accelerator: Any | None, memory_growth: bool | None = None) -> list[Any]:
    """Hides every accelerator but this `PhysicalDevice`, and returns those that it hid.

    `memory_growth` is applied to it unless None.
    """
    config = import_tensorflow().config
    visible = config.get_visible_devices()
    cpus = [device for device in visible if device.device_type == "CPU"]
    before = [device for device in visible if device not in cpus]
    wanted = [] if accelerator is None else [accelerator]
    goal = f"pin {accelerator.name}" if accelerator else "hide the accelerators"
    try:
        if before != wanted:
            config.set_visible_devices(cpus + wanted)
        growth = config.experimental
        if (
            accelerator is not None
            and memory_growth is not None
            and bool(growth.get_memory_growth(accelerator)) != memory_growth
        ):
            goal = f"turn memory growth {'on' if memory_growth else 'off'}"
            growth.set_memory_growth(accelerator, memory_growth)
    except RuntimeError:
        raise too_late(goal) from None
    return [device for device in before if device not in wanted]
