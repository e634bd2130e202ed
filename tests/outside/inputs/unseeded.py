"""Sends what unseeded generators and randomised hashes give, before "go" exists and after."""

import os
import random
import time

import numpy
from mpi4py import MPI

world = MPI.COMM_WORLD
generator = numpy.random.default_rng()
drawn, heard = [], []


def exchange():
    order = list({f"word {number}" for number in range(20)})
    drawn.append((random.random(), generator.random(), hash("cmde"), order, os.urandom(8)))
    heard.append(world.allgather(drawn[-1]))


for _ in range(10):
    exchange()
if world.rank == 0:
    print("ready", flush=True)
while not os.path.exists("go"):
    time.sleep(0.01)
exchange()

for rank, theirs in enumerate(world.allgather(drawn)):
    assert theirs == [everyones[rank] for everyones in heard]
# Nothing has fixed the seeds: the two ranks differ in every value.
assert all(ours != theirs for ours, theirs in zip(*heard[0]))
if world.rank == 0:
    print("the ranks agree")
