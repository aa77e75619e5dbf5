"""The job has been initialised through `devices` already, which `hvd.init` must accept."""

import horovod.tensorflow as hvd

hvd.init(process_sets="dynamic")
