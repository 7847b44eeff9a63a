import sys


def pytest_configure(config):
    config.addinivalue_line("markers", "linux: needs Linux, and is deselected elsewhere")


def pytest_collection_modifyitems(config, items):
    if sys.platform != "linux":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("linux")])
        items[:] = [item for item in items if not item.get_closest_marker("linux")]
