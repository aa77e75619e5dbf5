"""What setting up sends, and its errors, on ranks that pose as several machines."""

import json
import re

import pytest
from support.forking import PYTHON
from support.jobs import MPIEXEC, run, several_nodes

pytestmark = pytest.mark.once


def on_nodes(nodes, ranks, *arguments):
    return run([MPIEXEC, "-n", ranks, PYTHON, *arguments], env=several_nodes(nodes)).succeeded()


def received(nodes, ranks):
    output = on_nodes(nodes, ranks, "-m", "support.setting_up")
    return json.loads(re.search(r"received (.*)", output)[1])


def test_what_initialize_receives_grows_only_with_the_nodes():
    few, many = received(2, 4), received(4, 8)
    # Rank 0 has the most children in every tree, and the last rank has none.
    assert 0 < many[-1] - few[-1] < 2 * 250
    assert max(many) - max(few) < 2 * 1500


def test_mistakes_on_one_machine_are_errors_on_all_that_name_its_ranks():
    script = """
import os, pytest
from dataclasses import replace
from mpi4py import MPI
import devices
from devices.watchdog.messenger import MpiMessenger
from support.setting_up import Cards, NODE, RANK, initialize

def fails(message):
    with pytest.raises(devices.ConfigurationError, match=message):
        initialize()

probe, pin = Cards.probe, Cards.pin
if NODE == 1:
    Cards.probe = lambda *given: replace(probe(*given), devices=probe(*given).devices[:1])
fails(r"On ranks 1, 3 .node-0001.: 2 ranks on node-0001 .* only 1 device is visible")
Cards.probe = probe
if NODE == 1:
    Cards.pin = lambda self, seat: probe(self, True).devices[0]
fails("Ranks 1, 3 are on the same device, cards:0 .* of node-0001")

os.environ["RANKWISE_SHARE_DEVICES"] = "1"
devices.register(Cards())
devices.initialize("cards")
team = devices.internal.active_job().team
assert team.ranks_sharing_devices() == [[1, 3]]
assert [bool(each.device) for each in team.members] == [r % 2 == NODE for r in range(4)]
assert [each.host for each in team.members] == ["node-0000", "node-0001"] * 2
pair = team.subset([0, 1])
assert pair is None or pair.ranks_sharing_devices() == []

lists = devices.allgather_object([])
assert len(set(map(id, lists))) == 4, "each rank's object is a copy of its own"
assert devices.allgather_object(bytes([RANK]) * 2**20) == [bytes([r]) * 2**20 for r in range(4)]

# A messenger reads the first of thousands of messages before it has sent the last.
messenger, backlogs = MpiMessenger(MPI.COMM_SELF.Dup()), []
messenger.handlers[int] = lambda sender, number: backlogs.append(len(messenger._outbox))
for number in range(2000):
    messenger.send(0, number)
messenger.start()
messenger.close()
messenger._thread.join()
assert (len(backlogs), backlogs[0] > 1000) == (2000, True)
"""
    on_nodes(2, 4, "-c", script)
