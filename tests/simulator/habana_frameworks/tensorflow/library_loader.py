import os

from tensorflow.python.framework.load_library import load_pluggable_device_library

_loaded = []


def is_loaded():
    return bool(_loaded)


def load_habana_module():
    if not _loaded:
        load_pluggable_device_library(os.environ["SIM_PLUGIN"])
        _loaded.append(True)
