"""BytePS's fork of a `tf.distribute` strategy. Its name can be imported, and fails when used."""


class MirroredStrategy:
    """Not supported. It takes `devices` and `cross_device_ops`, and raises what to do instead."""

    def __init__(self, devices: object = None, cross_device_ops: object = None) -> None:
        raise NotImplementedError(
            "MirroredStrategy is not supported by rankwise-byteps. Remove the strategy and its "
            "scope, and call collectives.training.distribute(model) before fit."
        )
