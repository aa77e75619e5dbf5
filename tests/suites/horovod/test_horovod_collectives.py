"""Where the layer does better than Horovod, or refuses. The job has nodes of 2 ranks and 1."""

import json

import horovod
import horovod.keras
import horovod.tensorflow as hvd
import horovod.tensorflow.keras
import numpy as np
import pytest
import tensorflow as tf
from horovod.tensorflow.data import compute_service
from mpi4py import MPI
from support.answers import adasum, assert_same, related_values


def test_uneven_nodes(rank):
    place = hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()
    assert place == [(0, 2, 0, 2), (1, 2, 0, 1), (0, 1, 1, 2)][rank]
    assert not hvd.is_homogeneous()


def test_a_mean_does_not_overflow_on_the_way():
    assert hvd.allreduce(tf.constant(100, tf.int8)) == 100
    assert hvd.allreduce(tf.constant(2**60 + 1, tf.int64)) == 2**60 + 1
    assert hvd.allreduce(tf.constant(60000.0), compression=hvd.Compression.fp16) == 60000


def test_a_group_of_any_mixture(rank, size):
    sparse = tf.IndexedSlices(tf.ones([1, 2]), tf.constant([rank]), tf.constant([size, 2]))
    dense, rows, number = hvd.grouped_allreduce([tf.ones([5], tf.bfloat16), sparse, 2], op=hvd.Sum)
    assert (dense.dtype, dense[0], number) == (tf.bfloat16, size, 2 * size)
    np.testing.assert_array_equal(tf.convert_to_tensor(rows), np.ones([size, 2]))


def test_names_in_another_order_are_an_error_and_not_a_wrong_sum(rank):
    @tf.function
    def step():
        return hvd.allreduce(tf.constant(1.0), name="first" if rank else "second")

    with pytest.raises(tf.errors.FailedPreconditionError, match="second"):
        step()


NAMED_CALLS = {
    "allreduce": lambda name: hvd.allreduce(tf.ones([3]), name=name),
    "grouped_allreduce": lambda name: hvd.grouped_allreduce([tf.ones([3])], name=name),
    "allgather": lambda name: hvd.allgather([1], name),
    "grouped_allgather": lambda name: hvd.grouped_allgather([[1]], name),
    "broadcast": lambda name: hvd.broadcast(1, 0, name),
    "broadcast_": lambda name: hvd.broadcast_([tf.Variable(1.0)], 0, name),
    "alltoall": lambda name: hvd.alltoall(tf.ones([3]), name=name),
    "reducescatter": lambda name: hvd.reducescatter(tf.ones([3]), name=name),
    "broadcast_object": lambda name: hvd.broadcast_object(1, name=name),
    "broadcast_object_fn": lambda name: hvd.broadcast_object_fn(name=name)(1),
    "allgather_object": lambda name: hvd.allgather_object(1, name=name),
    "keras": lambda name: horovod.keras.allreduce(1.0, name),
}


@pytest.mark.parametrize("function", NAMED_CALLS)
def test_eager_calls_in_another_order(function, rank):
    for name in ("loss", "accuracy")[:: -1 if rank else 1]:
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"name: '(loss|accuracy)"):
            NAMED_CALLS[function](name)


TOKENS, TIME = 1_500_000_000, 1798224010.25


def test_eager_python_numbers_are_narrowed_unless_they_are_too_large(rank, size):
    for result, expected in [
        (hvd.allreduce(TOKENS, op=hvd.Sum), np.int64(size * TOKENS)),
        (hvd.allreduce(TOKENS), np.int32(TOKENS)),
        (hvd.allreduce(TIME + rank, op=hvd.Max), np.float64(TIME + size - 1)),
        (hvd.allreduce(0.5), np.float32(0.5)),
        (hvd.allreduce(np.float64(0.5)), np.float64(0.5)),
        (hvd.allreduce([tf.constant(1), TOKENS], op=hvd.Sum), np.array([1, TOKENS]) * size),
        (hvd.broadcast(0 if rank else 2**40, 0), np.int64(2**40)),
        (hvd.allgather([0.1] * rank), np.full(3, 0.1, np.float32)),
        (hvd.reducescatter([TOKENS] * size, op=hvd.Sum), np.array([size * TOKENS])),
        (hvd.alltoall([TIME] * size), np.full(size, TIME)),
    ]:
        assert_same(result, expected)


def test_python_numbers_in_a_graph(size):
    def summed(value, **options):
        return tf.function(lambda: hvd.allreduce(value, op=hvd.Sum), autograph=False, **options)()

    assert_same(summed(2), np.int32(2 * size))
    assert_same(summed(0.1), np.float32(0.1 * size))
    assert_same(summed(2 * TOKENS), np.int64(2 * TOKENS * size))
    assert_same(summed(TIME), np.float64(TIME * size))
    assert_same(summed(TOKENS, jit_compile=True), np.int64(TOKENS * size))
    assert_same(summed(0.5, jit_compile=True), np.float32(0.5 * size))
    for value, wide in ((TOKENS, "int64"), (2.0**24 - 1, "float64")):
        with pytest.raises(tf.errors.InvalidArgumentError, match=rf"constant\(value, tf.{wide}"):
            summed(value)


def test_averaged_metrics_keep_large_numbers(rank):
    logs = {"tokens": 2 * TOKENS + rank, "time": TIME + rank, "loss": 0.5 * rank}
    horovod.keras.callbacks.MetricAverageCallback().on_epoch_end(0, logs)
    expected = {"tokens": 2 * TOKENS + 1, "time": TIME + 1, "loss": np.float32(0.5)}
    tf.nest.map_structure(assert_same, logs, expected)


def test_values_that_no_tensor_holds():
    for value, message in ((2**63, "does not fit int64"), (np.ma.array([1], mask=True), "mask")):
        with pytest.raises(ValueError, match=message):
            hvd.allreduce(value)


def test_narrow_splits(size):
    rows, received = hvd.alltoall(tf.ones([100 * size]), np.full(size, 100, np.uint8))
    assert rows.shape == [100 * size]
    assert_same(received, np.full(size, 100, np.int32))


def test_a_mistake_on_one_rank_fails_the_call_on_all(rank, size):
    with pytest.raises((tf.errors.InvalidArgumentError, tf.errors.FailedPreconditionError)):
        hvd.broadcast(1.0, size if rank == 1 else 0)
    with pytest.raises(TypeError, match="rank 1 cannot pickle"):
        hvd.allgather_object((each for each in ()) if rank == 1 else None)
    assert hvd.allgather_object(rank) == list(range(size))


def test_sets_from_a_communicator_can_be_added_later(rank):
    comm = MPI.COMM_WORLD.Split(0 if rank else MPI.UNDEFINED)
    last_two = hvd.add_process_set(comm)
    assert (last_two.ranks, last_two.included()) == ([1, 2], rank > 0)
    if rank:
        assert hvd.allreduce(rank, op=hvd.Sum, process_set=last_two) == 3
    assert hvd.remove_process_set(last_two)
    for _ in range(2):  # removing one part of a split removes all, on every rank
        own_part = hvd.add_process_set(MPI.COMM_WORLD.Split(rank % 2))
        assert hvd.allreduce(1, op=hvd.Sum, process_set=own_part) == 2 - rank % 2
        assert hvd.remove_process_set(own_part)


def test_a_refused_duplicate_leaves_the_sets_as_they_were(rank, size):
    own_part = hvd.add_process_set(MPI.COMM_WORLD.Split(rank % 2))
    with pytest.raises(ValueError, match="duplicate"):
        hvd.add_process_set(own_part)
    assert hvd.remove_process_set(own_part)
    assert not hvd.remove_process_set(own_part)
    assert not hvd.remove_process_set(hvd.global_process_set)
    assert hvd.allreduce(1, op=hvd.Sum) == size

    middle = hvd.add_process_set([1])
    with pytest.raises(ValueError, match=r"\[1\] is a duplicate"):
        hvd.add_process_set(MPI.COMM_WORLD.Split(rank % 2))
    assert hvd.remove_process_set(hvd.add_process_set([0, 2]))
    assert hvd.remove_process_set(middle)


def test_init_with_other_ranks_than_devices_has_joined(monkeypatch):
    monkeypatch.setattr("horovod.common.job._job", None)  # as before the first hvd.init
    with pytest.raises(ValueError, match=r"would join 1 ranks.*already joined 3"):
        hvd.init(MPI.COMM_SELF)


@pytest.mark.parametrize("ranks", [[], [0, 7], [0, 0]])
def test_a_set_of_impossible_ranks(ranks):
    with pytest.raises(ValueError, match="new_group"):
        hvd.add_process_set(ranks)


def test_the_timeline(tmp_path):
    path = hvd.broadcast_object(tmp_path / "timeline.json")
    hvd.start_timeline(str(path), mark_cycles=True)
    tf.function(hvd.allreduce)(tf.ones([3]), name="recorded")
    hvd.stop_timeline()
    assert "recorded" in json.dumps(json.loads(path.read_text()))


def test_all_ranks_may_use_one_checkpoint_manager(tmp_path):
    folder = hvd.broadcast_object(tmp_path)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(v=tf.Variable(1.0)), folder, 1)
    for _ in range(10):
        hvd.allgather_object(None)
        manager.save()
    hvd.allgather_object(None)
    assert tf.train.latest_checkpoint(folder) == str(folder / "ckpt-10")


@pytest.mark.parametrize(
    "bad", [{"tensor": None}, {"op": "sum"}, {"compression": 1}, {"prescale_factor": "x"}], ids=str
)
def test_a_bad_argument_on_one_rank_fails_that_call_everywhere(bad):
    arguments = {"tensor": 10.0, "op": hvd.Sum} | (bad if hvd.rank() == 1 else {})
    own = (TypeError, ValueError) if hvd.rank() == 1 else tf.errors.FailedPreconditionError
    with pytest.raises(own):
        hvd.allreduce(**arguments)
    assert hvd.allreduce(100.0, op=hvd.Sum) == 100 * hvd.size()


def test_the_data_service_is_refused():
    with pytest.raises(NotImplementedError, match=r"service.* is not supported by"):
        compute_service.TfDataServiceConfig()


def test_adasum_takes_three_ranks_and_an_optimizer():
    values = related_values(0, hvd.size(), (4,), "float32")
    own, expected = values[hvd.rank()], np.float32(adasum(values))
    assert_same(hvd.allreduce(own, op=hvd.Adasum), expected, roundings=1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot combine"):
        hvd.allreduce(tf.constant(1), op=hvd.Adasum)

    weight = tf.Variable(tf.zeros(4))
    optimizer = horovod.keras.DistributedOptimizer(tf.keras.optimizers.SGD(1.0), op=hvd.Adasum)
    optimizer.apply_gradients([(tf.constant(own), weight)])
    assert_same(weight, -expected, roundings=1)
