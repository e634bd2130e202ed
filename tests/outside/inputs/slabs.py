"""Writes one HDF5 file from all ranks, changes each other's parts of it, and reads it back."""

import hashlib

import h5py
import numpy
from mpi4py import MPI

STEPS, SIDE = 150, 96

world = MPI.COMM_WORLD
with h5py.File("slabs.h5", "w", driver="mpio", comm=world) as file:
    total = file.create_dataset("total", (SIDE, SIDE), "f8", fillvalue=0.0, fill_time="alloc")
    for step in range(STEPS):
        columns = slice((world.rank + step) % world.size, None, world.size)
        slab = file.create_dataset(f"steps/{step}", (SIDE, SIDE), "f8", chunks=(32, 32))
        slab.attrs["step"] = step
        values = numpy.arange(SIDE * SIDE).reshape(SIDE, SIDE)[:, columns] + step
        with slab.collective:
            slab[:, columns] = values
        with total.collective:
            total[:, columns] = total[:, columns] + values
        file.flush()
        world.Barrier()

with h5py.File("slabs.h5", "r", driver="mpio", comm=world) as file:
    digest = hashlib.sha256(file["total"][:].tobytes())
    for step in range(STEPS):
        digest.update(file[f"steps/{step}"][:].tobytes())
    if world.rank == 0:
        print("result", file["total"][:].sum(), digest.hexdigest())
