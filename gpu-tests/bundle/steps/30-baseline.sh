# The driver alone, at the sizes of the next step.
gpu-baseline "$VENDOR" 8 65536 1048576 16777216
