"""TensorFlow's device list, as backends need to change it."""

from typing import Any

from .errors import ConfigurationError, describe_exception

TOO_LATE = (
    "devices.initialize() came too late to {goal}: TensorFlow has already started with {started}. "
    "Move the call to just after the imports, above the first line that makes a tensor, variable, "
    "dataset or model. If the script sets up its devices itself, use initialize(pin=False)."
)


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
            memory_growth is not None
            and bool(growth.get_memory_growth(accelerator)) != memory_growth
        ):
            goal = f"turn memory growth {'on' if memory_growth else 'off'}"
            growth.set_memory_growth(accelerator, memory_growth)
    except RuntimeError:
        started = ", ".join(device.name for device in before) or "no accelerator"
        raise ConfigurationError(TOO_LATE.format(goal=goal, started=started)) from None
    return [device for device in before if device not in wanted]
