"""The potential in a square chamber whose top wall is at 1000 V, by Jacobi sweeps on strips.

cmde run -n 4 python3 laplace.py [POINTS [SWEEPS]]
"""

import sys

import numpy as np
from mpi4py import MPI


def main(n: int = 51, sweeps: int = 6000) -> None:
    world = MPI.COMM_WORLD
    rank, ranks = world.rank, world.size
    if n < ranks or sweeps < 1:
        sys.exit("laplace: give at least one row for each rank, and one sweep")

    first = n * rank // ranks
    rows = n * (rank + 1) // ranks - first
    above = rank - 1 if rank > 0 else MPI.PROC_NULL
    below = rank + 1 if rank < ranks - 1 else MPI.PROC_NULL
    field = np.zeros((rows + 2, n + 2))
    if rank == 0:
        field[0] = 1000.0

    report_every = (sweeps + 9) // 10
    for done in range(1, sweeps + 1):
        world.Sendrecv(field[1], above, 0, field[-1], below, 0)
        world.Sendrecv(field[-2], below, 1, field[0], above, 1)
        field[1:-1, 1:-1] = 0.25 * (
            field[:-2, 1:-1] + field[2:, 1:-1] + field[1:-1, :-2] + field[1:-1, 2:]
        )
        if done % report_every == 0 or done == sweeps:
            # One rank has the centre, and the others add zero.
            row = n // 2 - first + 1
            centre = world.reduce(float(field[row, n // 2 + 1]) if 1 <= row <= rows else 0.0)
            if rank == 0:
                print(f"sweep {done}: {centre:.10f} V at the centre", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]))
