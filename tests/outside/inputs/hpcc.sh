#!/bin/sh
# Makes the input of hpcc from its own example: a matrix of order $1, on a grid of one by two ranks.
awk -v order="$1" '$2 == "Ns" { $1 = order } $2 == "Ps" { $1 = 1 } $2 == "Qs" { $1 = 2 } { print }' \
    /usr/share/doc/hpcc/examples/_hpccinf.txt >hpccinf.txt
