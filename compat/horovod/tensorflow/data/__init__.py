"""Horovod's helpers for the tf.data service are refused."""
