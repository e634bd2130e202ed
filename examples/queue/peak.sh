#!/bin/sh
#SBATCH --job-name=peak --output=peak.txt
# Finds the highest point of the map that doublet.toml has made.
awk '
    $1 == "doublet:" { focus = $5 }
    $1 == "second" && $5 + 0 > best { best = $5 + 0; at = focus " A and " $3 " A" }
    END { printf "peak: %.2f%% at %s\n", best, at }
' map/*.txt
