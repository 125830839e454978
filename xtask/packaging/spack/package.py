"""Spack's recipe. `cargo xtask dist --source` fills in the version and checksum."""

import os

from spack.package import (
    EnvironmentModifications,
    Prefix,
    Spec,
    depends_on,
    join_path,
    license,
    requires,
    version,
    which,
)
from spack_repo.builtin.build_systems.generic import Package

# The repository lies beside the archive, in spack_repo/memlane.
DIST: str = os.path.abspath(os.path.join(os.path.dirname(__file__), *[".."] * 4))


class Memlane(Package):
    """A GPU-aware transport runtime, with a drop-in for UCX and a libfabric provider.

    It opens the CUDA, ROCm and RDMA libraries at run time, so it depends on none.
    """

    url: str = f"file://{DIST}/memlane-@VERSION@-source.tar.gz"

    license("MIT OR Apache-2.0")
    version("@VERSION@", sha256="@SHA256@")

    requires("platform=linux")
    depends_on("c", type="build")
    depends_on("rust@1.89:", type="build")

    def setup_build_environment(self, env: EnvironmentModifications) -> None:
        env.set("CARGO_HOME", join_path(self.stage.path, "cargo-home"))
        env.set("CARGO_NET_OFFLINE", "true")

    def install(self, spec: Spec, prefix: Prefix) -> None:
        cargo = which("cargo", required=True)
        cargo("xtask", "install", "--prefix", prefix)
