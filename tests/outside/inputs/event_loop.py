"""Rank 0 prints its steps until rank 1 sees the file "go". Another thread wakes the loop for each."""

import asyncio
import os
import time

from mpi4py import MPI


async def main() -> None:
    step = 0
    while not MPI.COMM_WORLD.bcast(os.path.exists("go"), root=1):
        await asyncio.to_thread(time.sleep, 0.01)
        if MPI.COMM_WORLD.rank == 0:
            print("step", step, flush=True)
        MPI.COMM_WORLD.Barrier()
        step += 1


asyncio.run(main())
