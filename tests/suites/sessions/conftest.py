import pytest
import tensorflow as tf

v1 = tf.compat.v1


@pytest.fixture
def session():
    """Its graph is the default one, and it has a single thread, which no op may block."""
    config = v1.ConfigProto(
        inter_op_parallelism_threads=1, use_per_session_threads=True, allow_soft_placement=True
    )
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        yield session


@pytest.fixture(params=["v1", "v2"])
def control_flow(request):
    was_v2 = v1.control_flow_v2_enabled()
    (v1.enable_control_flow_v2 if request.param == "v2" else v1.disable_control_flow_v2)()
    yield
    (v1.enable_control_flow_v2 if was_v2 else v1.disable_control_flow_v2)()
