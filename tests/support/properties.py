"""Settings for property tests, which must be seeded and quick."""

from hypothesis import settings


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)
