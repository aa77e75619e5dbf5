"""How the ranks' values are merged up the tree, and what a rank then knows of the others."""

import pickle
import random

import pytest

from devices import Member
from devices.comm.roster import Members, Roster, Site
from devices.comm.tally import Tally, compact, merge
from devices.comm.tree import MOST_CHILDREN, relatives


def merged(values, place=0):
    known = {values[place]: [range(place, place + 1)]}
    parent, children = relatives(place, len(values))
    assert (parent is None) == (place == 0)
    assert len(children) <= MOST_CHILDREN
    for child in children:
        assert relatives(child, len(values))[0] == place
        merge(known, merged(values, child))
    return known


@pytest.mark.parametrize("size", [1, 2, 3, 5, 6, 22, 100])
@pytest.mark.parametrize("kinds", [1, 2, 7])
def test_every_rank_gets_its_own_value_back(size, kinds):
    values = random.Random(size).choices(range(kinds), k=size)
    tally = Tally(merged(values).items())
    assert list(tally) == [tally[rank] for rank in range(size)] == values
    assert (tally[-1], tally[1:3]) == (values[-1], values[1:3])
    assert tally.values == list(dict.fromkeys(values))


@pytest.mark.parametrize("node_of", [lambda rank: rank // 96, lambda rank: rank % 32])
def test_a_node_is_one_run_in_blocks_and_in_turns(node_of):
    known = merged(list(map(node_of, range(3072))))
    assert [len(runs) for runs in known.values()] == [1] * 32


def test_one_ranks_id_among_thousands_adds_only_its_own_size():
    unique_id = bytes(4096)
    known = merged([unique_id if rank == 7 else b"" for rank in range(3000)])
    assert len(pickle.dumps(known)) < len(unique_id) + 150


def test_only_evenly_spaced_ranks_become_a_range():
    assert compact([2, 5, 8]) == range(2, 9, 3)
    for ranks in ([4], [0, 1, 3], [2, 1, 0], [0, 2, 1], [0, 2, 3, 6]):
        assert compact(ranks) == tuple(ranks)


def test_members_have_details_only_on_this_machine():
    roster = Roster(Tally([(Site("a", 0, "A"), [range(2)]), (Site("b", 2, "B"), [range(2, 4)])]))
    near = roster.neighbours[1] = Member(1, "a", 0, "A", frozenset({5}))
    members, far = Members(roster, (1, 3)), Member(3, "b", 2, "B", frozenset())
    assert (list(members), members[1], members[:1]) == ([near, far], far, (near,))
    assert members.index(far) == 1
