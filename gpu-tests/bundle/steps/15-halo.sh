# The halo cases, alone and first: they make streams wait, which no emulator can vouch for.
gpu-suite "$VENDOR" --time-limit "${HALO_LIMIT:-60}" halo_
