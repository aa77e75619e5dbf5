import numpy as np
import pytest
import tensorflow as tf

import collectives
from collectives import allgather, allreduce, broadcast, new_group


def test_disjoint_groups_work_side_by_side(peers, rank, size):
    groups = [new_group(range(0, size, 2)), new_group(reversed(range(1, size, 2)))]
    own, other = groups[rank % 2], groups[1 - rank % 2]
    members = tuple(range(rank % 2, size, 2))
    assert (own.ranks, own.rank, own.size, other.rank) == (members, rank // 2, len(members), None)

    for _ in range(1 + rank % 2):
        large = np.full(200_000, rank, np.float32)
        np.testing.assert_array_equal(allreduce(large, "sum", group=own), sum(members))
    assert tf.function(lambda: allgather(rank, group=own))().numpy().tolist() == list(members)
    assert broadcast(float(rank), members[-1], group=own) == members[-1]
    assert collectives.broadcast_object(rank, members[-1], group=own) == members[-1]
    assert collectives.reducescatter([1.0] * own.size, "sum", group=own) == [own.size]
    collectives.barrier(group=own)

    with pytest.raises(ValueError, match=f"Rank {rank} is not in"):
        allreduce(1.0, group=other)
    with pytest.raises(ValueError, match=f"root={other.ranks[0]} is not valid"):
        broadcast(1.0, other.ranks[0], group=own)
    for group in groups:
        group.close()


def test_a_group_of_one_waits_for_nobody(rank):
    group = new_group([0])
    if rank == 0:
        assert allreduce(3.0, prescale=2, group=group) == 6
        assert allgather(3, group=group).numpy().tolist() == [3]
        assert collectives.alltoall([1, 2], group=group).numpy().tolist() == [1, 2]
        collectives.barrier(group=group)
    group.close()


def test_gradients_stay_in_their_group(peers, rank):
    group = new_group([0, 1])
    if group.rank is not None:
        x = tf.Variable(1.0)
        with tf.GradientTape() as tape:
            y = allreduce(x, "sum", group=group) * (rank + 1)
        assert tape.gradient(y, x) == 3
    group.close()


def test_a_closed_group_is_refused(peers, size):
    group = new_group(range(size))
    traced = tf.function(lambda: allreduce(1.0, "sum", group=group))
    assert traced() == size
    group.close()
    group.close()
    with pytest.raises(ValueError, match="is closed"):
        allreduce(1.0, group=group)
    with pytest.raises(tf.errors.FailedPreconditionError, match="group is closed"):
        traced()


@pytest.mark.parametrize(
    ("ranks", "message"),
    [([], "at least one"), ([0, 0], "none twice"), ([99], "does not exist"), (2, "list of ranks")],
)
def test_bad_ranks(ranks, message):
    with pytest.raises((TypeError, ValueError), match=message):
        new_group(ranks)


def test_ranks_that_ask_for_different_groups(peers, rank):
    with pytest.raises(ValueError, match=r"\[0\] on rank 0; \[1\] on rank"):
        new_group([min(rank, 1)])
