import pytest

pytest.register_assert_rewrite("support")


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: left to `make test-exhaustive`, for its time")
