# Arrays of PyTorch and CuPy through the C API, where Python has them.
python=${PYTHON:-python3} failed=0
if ! command -v "$python" >/dev/null; then
    echo "skipped: there is no $python"
    exit 0
fi
send() {
    echo "# $1${2:+ with $2}"
    PYTORCH_CUDA_ALLOC_CONF=${2:-} PYTORCH_HIP_ALLOC_CONF=${2:-} \
        timeout 200 "$python" "$BUNDLE/arrays.py" "$BUNDLE/lib/libmemlane.so" "$1" || failed=1
}
send torch
send torch expandable_segments:True
send cupy
exit $failed
