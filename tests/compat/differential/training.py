"""Tapes, optimizers, layers and callbacks on 3 ranks, in words that Keras 2 and 3 both take."""

import os
import sys
import tempfile

import horovod.keras as standalone
import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import numpy as np
import tensorflow as tf
from horovod.common import util
from horovod.common.exceptions import HorovodVersionMismatchError
from horovod.runner.common.util.env import get_env_rank_and_size
from observing import case, observe, write

keras = tf.keras
hvd.init(process_sets="dynamic")
rank = hvd.rank()
X = np.random.RandomState(rank).randn(8, 2).astype("float32")
Y = X @ np.float32([[1], [-2]]) + rank


@case
def dynamic_sets():
    first, second = hvd.add_process_set([0, 1]), hvd.add_process_set(hvd.ProcessSet([2]))
    ids = [first.process_set_id, second.process_set_id]
    removed = [hvd.remove_process_set(s) for s in (first, first, second, hvd.global_process_set)]
    return ids, removed, first.process_set_id, first.size()


pair = hvd.add_process_set([0, 2])
observe("a duplicate set", lambda: hvd.add_process_set([2, 0]))


class Halving:
    @staticmethod
    def compress(tensor):
        return tensor / 2, 3.0

    @staticmethod
    def decompress(tensor, context):
        return tensor * context


def taped(wrap=hvd.DistributedGradientTape, local=False, method="gradient", **options):
    dense, table, unused = tf.Variable([1.0, 2.0]), tf.Variable(tf.ones([3, 1])), tf.Variable(0.0)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(dense * X[0]) + tf.reduce_sum(tf.gather(table, [rank])) * (rank + 1)
    tape = wrap(tape, **options)
    if local:
        tape.register_local_source(dense)
    return getattr(tape, method)(loss, [dense, table, unused])


TAPES = {
    "defaults": {},
    "Sum": {"op": hvd.Sum},
    "sparse_as_dense": {"sparse_as_dense": True},
    "predivide": {"gradient_predivide_factor": 4.0, "sparse_as_dense": True},
    "custom compression": {"compression": Halving},
    "groups": {"groups": 2, "sparse_as_dense": True},
    "a set": {"process_set": pair},
    "a local source": {"local": True},
    "an unscaled local source": {"local": True, "scale_local_gradients": False},
    "predivide and Sum": {"gradient_predivide_factor": 4.0, "op": hvd.Sum},
    "negative groups": {"groups": -1},
}
for name, options in TAPES.items():
    observe(f"tape with {name}", lambda o=options: taped(**o))
observe("local and global", lambda: taped(local=True, method="get_local_and_global_gradients"))


def network(seed=0, *middle):
    layers = [keras.Input([2]), keras.layers.Dense(2), *middle, keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    random = np.random.RandomState(seed)
    for weight in model.trainable_variables:
        weight.assign(random.randn(*weight.shape).astype("float32") / 2)
    return model


def loss_of(model):
    return tf.reduce_mean(tf.square(model(X, training=True) - Y))


@case
def partial_tape():
    model = network()
    with hvd.PartialDistributedGradientTape(
        tf.GradientTape(), local_layers=model.layers[0]
    ) as tape:
        loss = loss_of(model)
    return tape.gradient(loss, model.trainable_variables)


@case
def tape_and_optimizer_reduce_once():
    model = network()
    optimizer = hvd_keras.DistributedOptimizer(keras.optimizers.SGD(0.01), op=hvd.Sum)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = loss_of(model)
        tape = hvd.DistributedGradientTape(tape, op=hvd.Sum)
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_variables), 5.0)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    step(), step()
    return model.get_weights()


@case
def v1_optimizer_in_eager_mode():
    weight = tf.Variable([1.0, 2.0])
    optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.MomentumOptimizer(0.1, 0.5))
    for _ in range(2):
        optimizer.minimize(lambda: tf.reduce_sum(weight * weight * X[0]), var_list=[weight])
    return weight, optimizer.get_name(), optimizer.get_slot_names()


@case
def synchronised_batch_normalisation():
    model = network(0, layer := hvd.SyncBatchNormalization(momentum=0.5))
    with tf.GradientTape() as tape:
        loss = loss_of(model)
    gradient = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables[:1])
    return layer.name, loss, layer.moving_mean, layer.moving_variance, gradient


def fitted(optimizer, model=None, callbacks=(), epochs=1):
    model = model or network()
    model.compile(optimizer, "mse")
    history = model.fit(X, Y, 2, epochs, verbose=0, shuffle=False, callbacks=list(callbacks))
    return model.get_weights(), int(optimizer.iterations.numpy()), history


def sgd():
    return keras.optimizers.SGD(0.05)


def partial_optimizer():
    model = network()
    return fitted(
        standalone.PartialDistributedOptimizer(sgd(), local_layers=model.layers[1]), model
    )


def copied(optimizer):
    return type(optimizer).from_config(optimizer.get_config())


def with_replaced_methods(**options):
    """Libraries of model-parallel embeddings register their variables from within the reduction."""
    model, optimizer = network(), wrap(sgd(), **options)
    reduce, reduce_shared = optimizer._allreduce, optimizer._allreduce_grads

    def registering(gradients, variables):
        optimizer.register_local_var(model.layers[0].kernel)
        return reduce(gradients, variables)

    optimizer._allreduce = registering
    optimizer._allreduce_grads = lambda *lists: reduce_shared(*lists, use_generic_names=True)
    return fitted(optimizer, model)


wrap = hvd_keras.DistributedOptimizer
FITS = {
    "a copy": lambda: fitted(copied(wrap(sgd(), op=hvd.Sum))),
    "a library's methods": with_replaced_methods,
    "a library's methods and passes": lambda: with_replaced_methods(backward_passes_per_step=2),
    "defaults": lambda: fitted(hvd.DistributedOptimizer(sgd())),
    "Sum": lambda: fitted(wrap(sgd(), op=hvd.Sum)),
    "clipping": lambda: fitted(wrap(keras.optimizers.SGD(0.05, global_clipnorm=1.0))),
    "two passes": lambda: fitted(wrap(keras.optimizers.Adam(0.05), backward_passes_per_step=2)),
    "summed passes": lambda: fitted(wrap(sgd(), backward_passes_per_step=2)),
    "averaged passes across epochs": lambda: fitted(
        wrap(sgd(), backward_passes_per_step=3, average_aggregated_gradients=True), epochs=2
    ),
    "a set": lambda: fitted(wrap(sgd(), process_set=pair)),
    "local layers": partial_optimizer,
    "Min": lambda: wrap(sgd(), op=hvd.Min),
}
for name, fit in FITS.items():
    observe(f"fit with {name}", lambda f=fit: f()[:2])


class Rates(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_end(self, batch, logs=None):
        self.seen.append(float(self.model.optimizer.learning_rate.numpy()))


@case
def all_callbacks():
    kinds = hvd_keras.callbacks
    # Horovod can correct only the momentum of legacy optimizers, which Keras 3 does not have.
    optimizers = keras.optimizers if hasattr(keras, "ops") else keras.optimizers.legacy
    rates = Rates()
    callbacks = [
        kinds.BroadcastGlobalVariablesCallback(1),
        kinds.MetricAverageCallback(),
        kinds.LearningRateWarmupCallback(0.03, warmup_epochs=2),
        kinds.LearningRateScheduleCallback(0.03, 0.5, start_epoch=2, end_epoch=4),
        kinds.LearningRateScheduleCallback(0.03, lambda e: 1 / e, start_epoch=4, staircase=False),
        rates,
    ]
    optimizer = wrap(optimizers.SGD(0.03, momentum=0.9))
    weights, steps, history = fitted(optimizer, network(rank), callbacks, epochs=5)
    # Keras 2 also broadcasts the running mean of the first epoch's loss.
    return weights, steps, rates.seen, history.history["lr"], history.history["loss"][1:]


@case
def a_local_variable_is_not_broadcast():
    model = network(rank)
    local = [model.layers[0].kernel]
    callback = hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=local)
    return fitted(wrap(keras.optimizers.SGD(0.0)), model, [callback])[0]


@case
def a_broadcast_as_a_branch():
    weight = tf.Variable(float(rank))

    @tf.function
    def step(is_first):
        tf.cond(is_first, lambda: hvd.broadcast_variables([weight], 1), lambda: tf.constant(True))
        return weight + 0

    return step(tf.constant(False)), step(tf.constant(True))


@case
def how_libraries_know_the_optimizer():
    optimizers = (sgd(), wrapped := wrap(sgd()), copied(wrapped))
    v1 = hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer())
    return (
        [("horovod._keras" in str(o), o.__module__.startswith("horovod")) for o in optimizers],
        "horovod" in str(v1),
        wrapped._allreduce_grads([tf.constant([rank * 1.0]), None]),
    )


@case
def undocumented_helpers():
    with util.env(HOROVOD_A_SETTING="1", HOROVOD_ANOTHER=None):
        inside = [os.environ.get(name) for name in ("HOROVOD_A_SETTING", "HOROVOD_ANOTHER")]
    nested = [[weight := tf.Variable(1.0)], weight]
    return [
        (inside, "HOROVOD_A_SETTING" in os.environ),
        get_env_rank_and_size(),
        [hvd.check_num_rank_power_of_2(count) for count in range(6)],
        [util.split_list(list(range(length)), 3) for length in (2, 8)],
        (hvd._executing_eagerly(), tf.function(lambda: hvd._executing_eagerly())()),
        hvd.refs_to_vars(hvd.vars_to_refs(nested)),
        hvd.broadcast.__defaults__[:2],
        hvd._allreduce(tf.constant(rank)),
        issubclass(HorovodVersionMismatchError, ImportError),
    ]


@case
def saving_the_best():
    with tempfile.TemporaryDirectory() as folder:
        best = hvd_keras.callbacks.BestModelCheckpoint(monitor="loss")
        unset, best.filepath = best.filepath, f"{folder}/best.keras"
        worsening = keras.callbacks.LearningRateScheduler(lambda epoch, _: [0.05, -0.05][epoch > 0])
        last = fitted(
            wrap(sgd()),
            callbacks=[hvd_keras.callbacks.MetricAverageCallback(), worsening, best],
            epochs=3,
        )[0]
        return unset, last, keras.models.load_model(best.filepath, compile=False).get_weights()


for module in (hvd_keras, standalone):
    observe(
        f"values in {module.__name__}",
        lambda m=module: [
            m.allreduce(rank + 1.0),
            m.allreduce([rank], "named", False),
            m.allgather([rank]),
            m.broadcast(np.float64(rank), 1),
            m.reducescatter(np.ones(4, "float32") * rank),
        ],
    )
    observe(f"op alone in {module.__name__}", lambda m=module: m.allreduce(1.0, op=hvd.Sum))
observe("no initial rate", lambda: hvd_keras.callbacks.LearningRateScheduleCallback(None, 0.5))
observe("fused batch normalisation", lambda: hvd.SyncBatchNormalization(fused=True))
observe(
    "a v1 optimizer with passes in eager mode",
    lambda: hvd.DistributedOptimizer(
        tf.compat.v1.train.AdamOptimizer(), backward_passes_per_step=2
    ),
)

write(sys.argv[1])
