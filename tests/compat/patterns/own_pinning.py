"""Chooses its GPUs after hvd.init(), in the way that the argument names, and trains a little."""

import sys

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf

first_two = hvd.ProcessSet([0, 1])
hvd.init(process_sets=[first_two] if sys.argv[1] == "visible" else None)
way, ranks = sys.argv[1], np.arange(1.0, hvd.size() + 1)

if way == "visible":
    gpus = tf.config.experimental.list_physical_devices("GPU")
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)
    if gpus:
        tf.config.experimental.set_visible_devices(gpus[hvd.local_rank()], "GPU")

    model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.zeros([1, 1], "float32")])
    model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.SGD(0.5)), "mse", jit_compile=False)
    model.fit(np.ones([1, 1], "float32"), np.float32([[hvd.rank() + 1]]), verbose=0)
    np.testing.assert_allclose(model.get_weights()[0], ranks.mean())
    if first_two.included():
        total = hvd.allreduce(tf.constant([hvd.rank() + 1.0]), op=hvd.Sum, process_set=first_two)
        assert total.numpy() == [3]

elif way in ("config", "config and visible"):
    tf.compat.v1.disable_eager_execution()
    config = tf.compat.v1.ConfigProto()
    config.gpu_options.allow_growth = True
    config.gpu_options.visible_device_list = str(hvd.local_rank())
    if way != "config":
        tf.config.set_visible_devices(
            tf.config.list_physical_devices("GPU")[hvd.local_rank()], "GPU"
        )
    if hasattr(config, "pluggable_device_options"):  # which is what the simulated GPU is
        config.pluggable_device_options.CopyFrom(config.gpu_options)

    fed = tf.compat.v1.placeholder(tf.float32, [2])
    with tf.device("/gpu:0"):
        total = hvd.allreduce(fed * 2.0, average=False) * 3.0
    with tf.compat.v1.Session(config=config) as session:
        result = session.run(total, {fed: [hvd.rank() + 1] * 2})
    np.testing.assert_array_equal(result, [6 * ranks.sum()] * 2)

else:
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)
    for turn in range(4):
        with tf.device(f"/gpu:{2 * hvd.local_rank() + turn % 2}"):
            own = tf.constant([hvd.rank() + 1.0]) * float(turn)
            reduce = hvd.allreduce if turn < 2 else tf.function(hvd.allreduce)
            assert reduce(own, op=hvd.Sum).numpy() == [turn * ranks.sum()]
