"""Replicas keep to the level of thread support that the program started MPI with."""

from support.launching import mpiexec

PROGRAM = """
import mpi4py
mpi4py.rc.thread_level = "funneled"
from mpi4py import MPI
import benday as bd

b = bd.Builder()
model = b.build(b.op.Mul(b.input("x", "float32", [2]), b.parameter("w", [1, 2]), name="y"))
try:
    bd.Trainer(model, bd.MSE("y"), replicas=MPI.COMM_WORLD)
except bd.InputError as error:
    print(error)
"""


def test_an_mpi_that_only_the_main_thread_may_call_is_refused():
    done = mpiexec(2, "-c", PROGRAM)
    assert (done.returncode, done.stdout.count("thread_level")) == (0, 2), done.stderr
