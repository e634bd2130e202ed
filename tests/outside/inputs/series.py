"""Appends a row at each step to two parallel HDF5 files: one stays open, and one is opened anew.

After 20 and 40 steps it waits for the files "gate-20" and "gate-40".
"""

import os
import time

import h5py
from mpi4py import MPI

STEPS = 60

world = MPI.COMM_WORLD


def opened(name, mode):
    return h5py.File(name, mode, driver="mpio", comm=world)


def append(file, step):
    if "rows" not in file:
        file.create_dataset("rows", (0, world.size), "i8", maxshape=(None, world.size))
    rows = file["rows"]
    rows.resize(len(rows) + 1, axis=0)
    rows[-1, world.rank] = step * world.size + world.rank
    file.flush()


with opened("held.h5", "w") as held:
    for step in range(STEPS):
        if step in (20, 40):
            if world.rank == 0:
                print(f"at gate {step}", flush=True)
            while not os.path.exists(f"gate-{step}"):
                time.sleep(0.01)
        append(held, step)
        with opened("reopened.h5", "a") as reopened:
            append(reopened, step)

for name in ("held.h5", "reopened.h5"):
    with opened(name, "r") as file:
        rows = file["rows"][:]
    if world.rank == 0:
        in_order = list(rows.flat) == list(range(rows.size))
        print(name, len(rows), "rows", "in order" if in_order else "out of order")
