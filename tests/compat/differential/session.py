"""TensorFlow 1 graphs on 3 ranks."""

import sys

import horovod.tensorflow as hvd
import numpy as np
import tensorflow.compat.v1 as tf
from observing import case, observe, write

tf.disable_v2_behavior()
pair = hvd.ProcessSet([0, 2])
hvd.init(process_sets=[pair])
rank = hvd.rank()
X = np.random.RandomState(rank).randn(3).astype("float32")
FEW_THREADS = tf.ConfigProto(inter_op_parallelism_threads=2)


def in_session(function):
    """A case with a graph and a session of its own."""

    def run():
        with tf.Graph().as_default(), tf.Session(config=FEW_THREADS) as session:
            return function(session)

    observe(function.__name__.replace("_", " "), run)


def outcome(session, fetches):
    try:
        return session.run(fetches)
    except tf.errors.OpError as error:
        return type(error).__name__


@in_session
def every_collective_and_its_gradient(session):
    x = tf.constant(X)
    results = [
        hvd.allreduce(x),
        hvd.allreduce(x, op=hvd.Max, name="largest"),
        hvd.grouped_allreduce([x, x * x], op=hvd.Sum)[1],
        hvd.allgather(x),
        hvd.broadcast(x, 1),
        hvd.alltoall(x),
        hvd.alltoall(x, [rank, 0, 3 - rank])[0],
        hvd.reducescatter(x),
    ]
    gradients = [tf.gradients(y * y * (rank + 1), x)[0] for y in results]
    scaled = hvd.allreduce(tf.constant([7 * rank]), prescale_factor=0.5, postscale_factor=2.0)
    return session.run([results, gradients, scaled, hvd.size_op()])


@in_session
def graphs_built_in_different_orders(session):
    inputs = {name: tf.constant(X * len(name), name=name) for name in ("a", "bb", "ccc")}
    order = np.roll(sorted(inputs), rank)
    if rank == 0:
        hvd.allreduce(tf.constant(X, name="never_run"))
    by_input = {name: hvd.allreduce(inputs[name]) for name in order}
    by_name = {name: hvd.allreduce(inputs[name] + 1, name=f"sum_{name}") for name in order}
    return session.run([by_input, by_name])


@in_session
def names_and_scopes(session):
    twins = [hvd.allreduce(tf.constant(X * factor), name="twin") for factor in (1, 2)]
    with tf.name_scope(f"tower_{rank}"):
        unscoped = hvd.allgather(tf.constant(X), name="shared", ignore_name_scope=True)
    return session.run([twins, unscoped])


@in_session
def a_mismatch_leaves_the_session_usable(session):
    wrong, right = hvd.allreduce(tf.ones([rank + 1])), hvd.allreduce(tf.constant(X))
    return outcome(session, wrong), session.run(right)


@in_session
def an_outsider_builds_what_it_cannot_run(session):
    return outcome(session, hvd.allreduce(tf.constant(X), op=hvd.Sum, process_set=pair))


@in_session
def objects(session):
    return hvd.broadcast_object({"from": "x" * rank}, 2), hvd.allgather_object(
        [rank] * rank, session
    )


@in_session
def broadcasts_of_variables(session):
    old, new = tf.Variable(X), tf.Variable(X, use_resource=True)
    session.run(tf.global_variables_initializer())
    session.run(hvd.broadcast_variables([old], 1))
    before = session.run([old, new])
    session.run(hvd.broadcast_global_variables(2))
    return before, session.run([old, new])


@in_session
def joining(session):
    fed = tf.placeholder(tf.float32, [3])  # TensorFlow would fold Horovod's op on a constant
    average, join = hvd.allreduce(fed), hvd.join()
    return [session.run(average, {fed: X}) for _ in range(rank)], session.run(join)


def trained(optimizer, embeds=True, **options):
    with tf.Graph().as_default():
        weight, table = tf.Variable(X), tf.Variable(X[:, None], use_resource=True)
        # Horovod takes a variable without a gradient only in the simplest case.
        unused, step = (
            tf.Variable(1.0, trainable=not options and embeds),
            tf.train.get_or_create_global_step(),
        )
        rows = tf.gather(table, [rank]) if embeds else table
        loss = tf.reduce_sum(tf.square(weight - X)) + tf.reduce_sum(tf.square(rows + rank))
        optimizer = hvd.DistributedOptimizer(optimizer, **options)
        clipped = [
            (g if g is None or v is table else tf.clip_by_norm(g, 1.0), v)
            for g, v in optimizer.compute_gradients(loss)
        ]
        train = optimizer.apply_gradients(clipped, global_step=step)
        hooks = [hvd.BroadcastGlobalVariablesHook(1)]
        with tf.train.MonitoredTrainingSession(hooks=hooks, config=FEW_THREADS) as session:
            for _ in range(5):
                session.run(train)
            return session.run([weight, table, unused, step]), len(tf.global_variables())


OPTIMIZERS = {
    "defaults": {},
    "Sum": {"op": hvd.Sum},
    "predivide": {"gradient_predivide_factor": 2.0, "sparse_as_dense": True},
    "summed passes": {"backward_passes_per_step": 2, "sparse_as_dense": True},
    "averaged passes": {
        "backward_passes_per_step": 2,
        "average_aggregated_gradients": True,
        "embeds": False,
    },
    "a set": {"process_set": pair},
}
for name, options in OPTIMIZERS.items():
    observe(
        f"training with {name}",
        lambda o=options: trained(tf.train.MomentumOptimizer(0.05, 0.5), **o),
    )


@case
def adam():
    return trained(tf.train.AdamOptimizer(0.1))


write(sys.argv[1])
