//! The first-party plugins that Cargo features link in, for programs that have no plugin files.

use memlane_plugin_api::manifest::Linked;

pub(crate) const FIRST_PARTY: &[Linked] = &[
    #[cfg(feature = "shm")]
    memlane_shm::LINKED,
    #[cfg(feature = "xpmem")]
    memlane_xpmem::LINKED,
    #[cfg(feature = "tcp")]
    memlane_tcp::LINKED,
    #[cfg(feature = "verbs")]
    memlane_verbs::LINKED,
    #[cfg(feature = "libfabric")]
    memlane_libfabric::LINKED,
    #[cfg(feature = "cuda")]
    memlane_cuda::LINKED,
    #[cfg(feature = "rocm")]
    memlane_rocm::LINKED,
    #[cfg(feature = "gdrcopy")]
    memlane_gdrcopy::LINKED,
];

/// Those, and the one that the default features leave out.
#[cfg(test)]
pub(crate) fn every_first_party() -> impl Iterator<Item = Linked> {
    let optional = (!cfg!(feature = "libfabric")).then_some(memlane_libfabric::LINKED);
    FIRST_PARTY.iter().copied().chain(optional)
}
