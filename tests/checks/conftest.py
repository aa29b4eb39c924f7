from importlib.util import find_spec


def pytest_ignore_collect(collection_path, config):
    """A framework is slow to import, and may be absent."""
    for name in ("torch", "mindspore"):
        if collection_path.name == f"test_{name}.py":
            is_unwanted = f"not {name}" in config.getoption("markexpr")
            return True if is_unwanted or find_spec(name) is None else None
    return None
