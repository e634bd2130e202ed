#!/bin/sh
# Makes water.tpr for GROMACS, from the box of 216 molecules that comes with it. $1 is the side in nm.
set -e
printf '#include "oplsaa.ff/forcefield.itp"\n#include "oplsaa.ff/spce.itp"\n[ system ]\nwater\n[ molecules ]\n' >water.top
gmx -quiet solvate -cs spc216.gro -box "$1" -o water.gro -p water.top
gmx -quiet grompp -f "$(dirname "$0")/water.mdp" -c water.gro -p water.top -o water.tpr
