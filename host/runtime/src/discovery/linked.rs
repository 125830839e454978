//! The first-party plugins that Cargo features link in, for programs that have no plugin files.

use memlane_plugin_api::manifest::Linked;

pub(crate) const FIRST_PARTY: &[Linked] = &[
    #[cfg(feature = "shm")]
    memlane_shm::LINKED,
    #[cfg(feature = "tcp")]
    memlane_tcp::LINKED,
    #[cfg(feature = "verbs")]
    memlane_verbs::LINKED,
    #[cfg(feature = "cuda")]
    memlane_cuda::LINKED,
    #[cfg(feature = "rocm")]
    memlane_rocm::LINKED,
    #[cfg(feature = "gdrcopy")]
    memlane_gdrcopy::LINKED,
];
