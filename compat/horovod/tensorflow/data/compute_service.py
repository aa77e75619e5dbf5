"""Horovod's helpers for the tf.data service are refused."""

from ...common.refusals import refused

TfDataServiceConfig = refused("The tf.data service", "TfDataServiceConfig")
compute_worker_fn = refused("The tf.data service", "compute_worker_fn")
send_to_data_service = refused("The tf.data service", "send_to_data_service")
tf_data_service = refused("The tf.data service", "tf_data_service")
