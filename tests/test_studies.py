import pytest
from support import *


@pytest.mark.parametrize(
    ("name", "expected", "times"),
    [("matmul", "1024", 1), ("retracing", "(4, 8)", 3), ("gradients", "yes", 4), ("grappler", "constant_folding", 1)],
)
def test_a_study_prints_its_table(process, name, expected, times):
    assert process(program=(str(REPOSITORY / f"experiments/studies/{name}.py"),)).out.count(expected) == times
