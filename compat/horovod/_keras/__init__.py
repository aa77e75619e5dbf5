"""What `horovod.keras` and `horovod.tensorflow.keras` share. Each may have a Keras of its own."""
