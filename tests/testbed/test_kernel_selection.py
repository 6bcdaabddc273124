"""A renamed test must not drop out of `make test-kernels` unnoticed."""

from hack.kernels import selection


def test_every_entry_of_every_selection_names_a_test():
    tests = selection.collect([*selection.FOLDERS, "--assert=plain"])
    for patterns in selection.SELECTIONS.values():
        for pattern in patterns:
            assert any(selection.matches([pattern], test) for test in tests), pattern
