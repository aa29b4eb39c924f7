"""What docs/errors.md says that MPI sees late or never, and that the fake sees at once."""

import numpy as np
import pytest

import collectives
from collectives import DeadlockError, LeakError
from collectives.mpi import from_mpi4py, to_mpi4py
from tests.backends.corpus import bad_arguments, call_ordering, failures, local_concurrency
from tests.backends.corpus.outcomes import outcomes_on_fake, outcomes_on_mpi
from tests.backends.corpus.verdicts import SIZE, check_verdict, noting_the_line, parse

TIMEOUT = 1

UNSEEN_WITHOUT_CHECKS = [
    call_ordering.both_send_eight_bytes_first,
    local_concurrency.one_element_of_a_large_input_changes,
]
SEEN_WITHOUT_CHECKS = [
    bad_arguments.negative_root,
    bad_arguments.every_rank_catches_its_bad_argument_and_goes_on,
    failures.one_rank_fails_an_assert_while_the_others_wait,
    failures.survivors_regroup,
]


def endless_polling(comm):
    comm = collectives.init(timeout=TIMEOUT)
    if comm.rank == 0:
        work = comm.irecv(1, like=0)
        while not work.done():
            pass
        work.wait()


def endless_polling_with_no_wait(comm):
    comm = collectives.init(timeout=TIMEOUT)
    if comm.rank == 0:
        work = comm.irecv(1, like=0)
        while not work.done():
            pass


def deadlock_across_adopted_communicators(comm):
    raw = to_mpi4py(comm.group(range(SIZE)))
    with from_mpi4py(raw, timeout=TIMEOUT) as a, from_mpi4py(raw, timeout=TIMEOUT) as b:
        (a if comm.rank else b).barrier()


def unchecked(comm, program):
    return noting_the_line(collectives.init(check=False), program)


def unchecked_non_blocking_call_that_nobody_meets(comm):
    comm = collectives.init(check=False, timeout=TIMEOUT)
    if comm.rank == 2:
        comm.iall_reduce(1).wait()


def unchecked_refusal(comm):
    comm = collectives.init(check=False)
    try:
        return comm.all_reduce(np.ones(2), "total" if comm.rank == 1 else "sum")
    except ValueError:
        return comm.all_reduce(np.ones(2))


@pytest.fixture(scope="module")
def mpi_outcomes():
    alone = [endless_polling, endless_polling_with_no_wait, deadlock_across_adopted_communicators]
    alone += [unchecked_refusal, unchecked_non_blocking_call_that_nobody_meets]
    jobs = {program.__name__: (program, ()) for program in alone}
    jobs |= {p.__name__: (unchecked, (p,)) for p in UNSEEN_WITHOUT_CHECKS + SEEN_WITHOUT_CHECKS}
    return outcomes_on_mpi(jobs, SIZE)


def test_the_fake_sees_endless_polling():
    error, *others = outcomes_on_fake(endless_polling, SIZE, engine="greenlet")
    assert isinstance(error, DeadlockError)
    assert "rank 0 waits for rank 1, which returned" in str(error)
    assert others == [None] * 3


def test_a_call_that_fails_while_it_is_polled_must_still_be_waited_on():
    error, *others = outcomes_on_fake(endless_polling_with_no_wait, SIZE, engine="greenlet")
    assert isinstance(error, LeakError)
    assert others == [None] * 3


@pytest.mark.parametrize("program", UNSEEN_WITHOUT_CHECKS)
def test_the_fake_checks_even_when_told_not_to(program):
    check_verdict(program, outcomes_on_fake(unchecked, SIZE, (program,)))


@pytest.mark.launches_mpi
class TestOnMpi:
    def test_endless_polling_meets_the_timeout(self, mpi_outcomes):
        error, *others = mpi_outcomes["endless_polling"]
        assert isinstance(error, DeadlockError)
        assert "rank 0 has waited for rank 1 past the timeout of 1 s" in str(error)
        assert parse(error)[1][0].source == "work = comm.irecv(1, like=0)"
        assert others == [None] * 3

    def test_a_call_that_times_out_while_it_is_polled_must_still_be_waited_on(self, mpi_outcomes):
        error, *others = mpi_outcomes["endless_polling_with_no_wait"]
        assert isinstance(error, LeakError)
        assert others == [None] * 3

    def test_a_deadlock_across_adopted_communicators_meets_the_timeout(self, mpi_outcomes):
        errors = mpi_outcomes["deadlock_across_adopted_communicators"]
        assert [type(error) for error in errors] == [DeadlockError] * SIZE
        assert any("past the timeout of 1 s" in str(error) for error in errors)

    @pytest.mark.parametrize("program", UNSEEN_WITHOUT_CHECKS)
    def test_without_checks_some_faults_pass(self, program, mpi_outcomes):
        assert mpi_outcomes[program.__name__] == [None] * SIZE

    @pytest.mark.parametrize("program", SEEN_WITHOUT_CHECKS)
    def test_without_checks_bad_arguments_and_failures_are_seen(self, program, mpi_outcomes):
        check_verdict(program, mpi_outcomes[program.__name__])

    def test_without_checks_a_non_blocking_call_meets_the_timeout(self, mpi_outcomes):
        error = mpi_outcomes["unchecked_non_blocking_call_that_nobody_meets"][2]
        assert isinstance(error, DeadlockError)
        assert "past the timeout of 1 s" in str(error)

    def test_without_checks_a_refused_call_still_takes_its_turn(self, mpi_outcomes):
        for error in mpi_outcomes["unchecked_refusal"]:
            assert isinstance(error, collectives.MismatchError)
            assert "refused on rank 1" in str(error)
