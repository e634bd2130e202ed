#!/bin/sh
# Makes OpenFOAM's own case of a cavity, on a finer mesh and in two parts.
set -e
cp -r /usr/share/doc/openfoam-examples/examples/incompressible/icoFoam/cavity/cavity/* .
sed -i 's/(20 20 1)/(40 40 1)/' system/blockMeshDict
sed -i -e 's/^deltaT.*/deltaT 0.002;/' -e 's/^writeInterval.*/writeInterval 50;/' system/controlDict
echo 'FoamFile { version 2.0; format ascii; class dictionary; object decomposeParDict; }
numberOfSubdomains 2; method simple; coeffs { n (2 1 1); }' >system/decomposeParDict
blockMesh
decomposePar
