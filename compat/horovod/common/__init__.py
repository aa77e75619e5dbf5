"""The parts that need no TensorFlow."""
