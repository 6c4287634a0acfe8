from tests.data.conftest import logs_reach_caplog, own_cache  # noqa: F401
