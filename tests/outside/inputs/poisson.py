"""Solves Poisson's equation on a square with PETSc, by conjugate gradients."""

from petsc4py import PETSc

SIDE = 300

matrix = PETSc.Mat().createAIJ(SIDE * SIDE, nnz=5)
for cell in range(*matrix.getOwnershipRange()):
    row, column = divmod(cell, SIDE)
    matrix[cell, cell] = 4.0
    for near_row, near_column in (
        (row - 1, column),
        (row + 1, column),
        (row, column - 1),
        (row, column + 1),
    ):
        if 0 <= near_row < SIDE and 0 <= near_column < SIDE:
            matrix[cell, near_row * SIDE + near_column] = -1.0
matrix.assemble()

solver = PETSc.KSP().create()
solver.setOperators(matrix)
solver.setType("cg")
solver.getPC().setType("jacobi")
solver.setTolerances(rtol=1e-12)
solution, load = matrix.createVecs()
for strength in range(1, 5):
    load.set(strength)
    solver.solve(load, solution)
    PETSc.Sys.Print("result", solver.getConvergedReason(), solution.norm(), solution.max()[1])
