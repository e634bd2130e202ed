"""A pool's workers square numbers until the file "go" is there. Each step is printed."""

import os
import time

from mpi4py.futures import MPIPoolExecutor


def square(number: int) -> int:
    return number * number


if __name__ == "__main__":
    with MPIPoolExecutor(2) as pool:
        step = 0
        while not os.path.exists("go"):
            assert sum(pool.map(square, range(step, step + 4))) == 4 * step * step + 12 * step + 14
            print("step", step, flush=True)
            step += 1
            time.sleep(0.01)
