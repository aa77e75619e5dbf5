"""The gradients that the benchmarks exchange."""

import math


def resnet50_shapes() -> list[tuple[int, ...]]:
    """Of the trainable variables of `keras.applications.ResNet50`."""
    shapes: list[tuple[int, ...]] = []

    def convolution(side: int, inputs: int, outputs: int) -> None:
        shapes.extend([(side, side, inputs, outputs), *[(outputs,)] * 3])  # bias, gamma and beta

    convolution(7, 3, channels := 64)
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        convolution(1, channels, 4 * width)
        for _ in range(blocks):
            convolution(1, channels, width)
            convolution(3, width, width)
            convolution(1, width, channels := 4 * width)
    shapes += [(channels, 1000), (1000,)]
    assert (len(shapes), sum(map(math.prod, shapes))) == (214, 25_583_592)
    return shapes
