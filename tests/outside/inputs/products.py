"""Multiplies matrices on the threads of a BLAS until there is a file "go", and checks each product."""

import os

import numpy as np

SIZE = 300
left = np.arange(SIZE * SIZE).reshape(SIZE, SIZE) % 7
expected = left @ left.T
print("ready", flush=True)
while not os.path.exists("go"):
    assert (left.astype(float) @ left.T.astype(float) == expected).all()

# These load libraries that no image has seen.
import decimal

print(decimal.Decimal(int(np.fft.fft(expected[0])[0].real.round())), len(os.listdir("/proc/self/task")))
