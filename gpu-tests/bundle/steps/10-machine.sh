# What the figures were taken on.
cat "$BUNDLE/VERSION"
uname -srm
echo "$(nproc) cores:$(sed -n 's/^model name[^:]*://p' /proc/cpuinfo | head -n 1)"
if command -v nvidia-smi >/dev/null; then
    nvidia-smi --format=csv --query-gpu=name,driver_version,pcie.link.gen.max,pcie.link.width.max
fi
memlane info
