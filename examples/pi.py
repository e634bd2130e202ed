"""Pi, from random points in the unit square. The count is the same for any number of ranks.

cmde run -n 4 python3 pi.py [CHUNKS]
"""

import sys

import numpy as np
from mpi4py import MPI

SEED = 20261005
CHUNK_POINTS = 500_000


def hits_in(chunk: int) -> int:
    random = np.random.default_rng([SEED, chunk])
    x = random.random(CHUNK_POINTS)
    y = random.random(CHUNK_POINTS)
    return int(np.count_nonzero(x * x + y * y < 1))


def main(chunks: int = 16) -> None:
    world = MPI.COMM_WORLD
    own = sum(hits_in(chunk) for chunk in range(world.rank, chunks, world.size))
    hits = world.allreduce(own)
    if world.rank == 0:
        points = chunks * CHUNK_POINTS
        print(f"{hits} hits of {points}: pi is about {4 * hits / points:.6f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
