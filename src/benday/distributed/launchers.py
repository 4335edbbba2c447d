"""What the program that started this process says of the job."""

import os

from benday.base.errors import ToolchainError

#: Those of MPICH's and Open MPI's mpiexec, and of Slurm's srun.
SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def launched_processes() -> int:
    """Return how many processes the launcher has started.

    The first variable that is set counts, since mpiexec may itself run under srun.
    """
    return next((int(size) for name in SIZE_VARIABLES if (size := os.environ.get(name, "")).isdecimal()), 1)


def require_joined(ranks: int) -> None:
    """Raise if several processes were launched but MPI sees only one.

    Under a launcher that it does not know, an MPI library lets each process think that it is alone.
    """
    if ranks == 1 and (launched := launched_processes()) > 1:
        raise ToolchainError(
            f"{launched} processes were started, but MPI has not joined them, so each would train alone. Use the "
            "mpiexec of the MPI library that mpi4py loads, or under Slurm srun --mpi=pmi2 (for Open MPI, --mpi=pmix)."
        )
