"""Bytes that each rank sends per step, counted by the kernel on the loopback device with MPI forced onto TCP.

MPIR_CVAR_NOLOCAL=1 FI_PROVIDER=tcp UCX_TLS=tcp mpiexec -n 2 python benchmarks/traffic.py
"""

from pathlib import Path

from mpi4py import MPI
from workloads import WORKLOADS

import benday as bd

STEPS = 20


def bytes_sent():
    MPI.COMM_WORLD.Barrier()
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


if __name__ == "__main__":
    world, workload = MPI.COMM_WORLD, WORKLOADS["mlp"]
    model = bd.load(workload.path)  # training.py exports it
    for sharded in (False, True):
        trainer = bd.Trainer(model, bd.CrossEntropy("logits"), replicas=world, shard_optimizer=sharded)
        trainer.step(workload.batch(0))
        start = bytes_sent()
        for step in range(STEPS):
            trainer.step(workload.batch(step))
        each = (bytes_sent() - start) / STEPS / world.size
        if world.rank == 0:
            weights = sum(array.nbytes for array in model.parameters.values())
            print(f"{world.size} ranks, sharded={sharded}: {each:,.0f} bytes, {each / weights:.2f} x the weights")
