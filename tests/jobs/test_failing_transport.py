"""A library that reports a failure half-way through a call."""

import pytest
from support.jobs import run_script, several_nodes, with_entry_points

BROKEN_TRANSPORT = """
from collectives import Transport

class Broken(Transport):
    name = "broken"

    def fail(self, *arguments):
        raise OSError("the cable is loose")

    allreduce = reducescatter = broadcast = allgather = alltoall = fail
    connect = close = lambda self: None
    supports = lambda self, *arguments: True
"""


@pytest.mark.once
def test_the_error_names_the_call_with_or_without_stages(tmp_path):
    script = """
        import pytest, tensorflow as tf
        import collectives, devices

        devices.initialize(transport="broken", hierarchical=True)
        group = collectives.new_group(range(3))
        assert "hierarchical" in collectives.route("float32")
        with pytest.raises(tf.errors.AbortedError, match="allreduce 'a' failed: .*cable is loose"):
            collectives.allreduce(tf.ones([1000]), name="a")
        with pytest.raises(tf.errors.AbortedError, match="broadcast 'b' failed: .*cable is loose"):
            collectives.broadcast(1.0, group=group, name="b")
        with pytest.raises(tf.errors.AbortedError, match="This group has failed"):
            collectives.barrier()
        print("told three times", flush=True)
    """
    (tmp_path / "broken.py").write_text(BROKEN_TRANSPORT)
    env = with_entry_points(tmp_path, "[rankwise.transports]\nbroken = broken:Broken")
    assert "told three times" in run_script(3, script, env=env | several_nodes(2)).failed()
