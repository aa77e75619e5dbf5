import collectives


def test_every_public_name_can_be_had():
    assert [getattr(collectives, name).__name__ for name in dir(collectives)] == collectives.__all__
