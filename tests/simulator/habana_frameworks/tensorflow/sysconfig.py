import os

import tensorflow as tf

if not tf.__version__.startswith("2.15.0"):
    raise ImportError(f"The bridge does not support TensorFlow {tf.__version__}")


def get_lib_dir():
    return os.environ["SIM_BRIDGE_FOLDER"]
