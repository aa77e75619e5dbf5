"""The CUDA target of the XLA custom call, called as XLA would, with a simulated stream.

XLA itself cannot compile for the simulated device.
"""

import ctypes
import os
from ctypes import CFUNCTYPE, byref, c_char_p, c_size_t, c_void_p

import numpy as np
import pytest
import tensorflow as tf
from simulator import rig

from collectives import allreduce, core, xla
from collectives.groups import link_of
from collectives.plans import Plan, Signature

pytestmark = pytest.mark.skipif(os.environ["SIM_VENDOR"] != "cuda", reason="only CUDA has one")


def words(*values):
    return (c_size_t * len(values))(
        *(ctypes.addressof(v) if isinstance(v, ctypes.Array) else v or 0 for v in values)
    )


def call_untyped(target, stream, operands, results, description):
    status = words(*[0] * 8)
    call = CFUNCTYPE(None, c_void_p, c_void_p, c_char_p, c_size_t, c_void_p)(target)
    call(stream, words(*operands, *results), description, len(description), status)
    assert not any(status)


def call_typed(target, stream, operands, results, description):
    """Each struct of xla/ffi/api/c_api.h starts with its size and an extension pointer."""

    @CFUNCTYPE(c_void_p, ctypes.POINTER(c_void_p))
    def get_stream(arguments):
        arguments[3] = stream

    api = words(*[0] * 10, ctypes.cast(get_stream, c_void_p).value)
    buffers = [[words(0, 0, 0, address) for address in each] for each in (operands, results)]
    argument_list, result_list = (words(*each) for each in buffers)
    text = ctypes.create_string_buffer(description)
    span = words(text, len(description))
    attribute_list = words(span)
    frame = words(
        *(0, 0, api, 0, 3),
        *(0, 0, len(operands), 0, argument_list),
        *(0, 0, len(results), 0, result_list),
        *(0, 0, 1, 0, 0, attribute_list),
    )
    assert CFUNCTYPE(c_void_p, c_void_p)(target)(frame) is None


@pytest.mark.parametrize("call", [call_untyped, call_typed])
def test_the_target_waits_for_the_stream_that_it_is_given(call, rank, size):
    link = link_of(None)
    assert xla.obstacle(link, uses_vendor=True) is None, "the CUDA target must register"
    plan = Plan(link, Signature("allreduce", None), "allreduce", ("x",), uses_vendor=True)
    description = xla.describe(plan, [tf.TensorSpec([1000], tf.float32)])

    cuda = ctypes.CDLL("libcuda.so.1")
    stream, value, result, token = addresses = [c_void_p() for _ in range(4)]
    cuda.cuCtxPushCurrent_v2(link.vendor._context)
    cuda.cuStreamCreate(byref(stream), 1)
    for address in addresses[1:]:
        cuda.cuMemAlloc_v2(byref(address), c_size_t(4000))
    own, total = np.full(1000, rank + 1, np.float32), np.zeros(1000, np.float32)
    cuda.cuMemcpyHtoDAsync_v2(value, c_void_p(own.ctypes.data), c_size_t(4000), stream)

    synchronizations = rig.peek("device_synchronizations")
    core.library().rankwise_xla_target.restype = c_void_p
    target = core.library().rankwise_xla_target(call is call_typed, True)
    call(target, stream.value, [value.value, token.value], [result.value, token.value], description)

    cuda.cuMemcpyDtoH_v2(c_void_p(total.ctypes.data), result, c_size_t(4000))
    cuda.cuCtxPopCurrent_v2(byref(c_void_p()))
    np.testing.assert_array_equal(total, size * (size + 1) / 2)
    assert rig.count("device_synchronizations") == synchronizations


def test_a_direct_call_that_would_go_through_the_host_is_refused():
    with pytest.raises(RuntimeError, match="jit_compile=True: it goes through mpi"):
        tf.function(lambda: allreduce(1, "sum"), jit_compile=True)()
