# The tests. Each case has two processes that spin.
gpu-suite "$VENDOR" --jobs "${JOBS:-$((($(nproc) + 3) / 4))}" --time-limit "${CASE_LIMIT:-240}"
