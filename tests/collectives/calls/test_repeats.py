"""What is remembered of a call must not leak into another that only resembles it."""

import numpy as np
import pytest

import collectives
import fakehccl


def function_at(filename, line):
    names = {}
    source = "\n" * (line - 1) + "def program(comm): comm.all_reduce(1)"
    exec(compile(source, filename, "exec"), names)
    return names["program"]


def test_equal_functions_in_other_files_keep_their_own_lines():
    sites = [("a.py", 1), ("b.py", 1), ("a.py", 7)] * 2
    programs, trace = {site: function_at(*site) for site in sites}, collectives.Trace()
    fakehccl.run(lambda comm: [programs[site](comm) for site in sites], 1, trace=trace)
    assert [call.site for call in trace.calls(0)] == sites


@pytest.mark.ranks(2)
def test_one_line_serves_every_kind_of_out(comm):
    values, whole = np.arange(4.0) + comm.rank, np.zeros(8)
    outs = {
        "none": lambda x: None,
        "own memory": np.empty_like,
        "the input": lambda x: x,
        "a view of the input": lambda x: x[:],
        "a slice": lambda x: whole[:4],
        "strided": lambda x: whole[::2],
        "byte-swapped": lambda x: np.empty(4, x.dtype.newbyteorder()),
    }
    for name, make_out in [*outs.items()] * 2:
        x = values.copy()
        out = make_out(x)
        result = comm.all_reduce(x, out=out)
        assert result.tolist() == [1, 3, 5, 7], name
        assert out is None or result is out


@pytest.mark.ranks(2)
@pytest.mark.parametrize("length", [1, 1000])
def test_one_line_serves_handles_with_other_options(comm, length):
    options = [{}, {"check": False}, {"ordered": False}, {"check": False, "ordered": False}]
    for step, handle in enumerate([collectives.init(**each) for each in options] * 2):
        total = handle.all_reduce(np.full(length, step + comm.rank))
        assert total.tolist() == [2 * step + 1] * length
