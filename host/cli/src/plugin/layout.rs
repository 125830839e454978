//! Compares the ABI types that a Rust plugin was built with against this command's own.

use std::path::Path;

/// Passes a plugin that exports no layout. This maps the file, so it belongs in a child process.
#[cfg(feature = "layout")]
pub fn compare(file: &Path) -> Result<(), String> {
    use memlane_plugin_api::layout::{LAYOUTS, Layouts, compare};
    use memlane_plugin_api::manifest::LAYOUT_SYMBOL_PREFIX;

    let (manifest, library) = super::check::loaded::map(file)?;
    let symbol = format!("{LAYOUT_SYMBOL_PREFIX}{}", manifest.name);
    // SAFETY: the symbol's name fixes its type, down to the version of `abi_stable`.
    match unsafe { library.get::<extern "C" fn() -> Layouts>(symbol.as_bytes()) } {
        Ok(layouts) => compare(LAYOUTS, layouts()),
        Err(_) => Ok(()),
    }
}

/// Without `abi_stable` there is nothing to compare with.
#[cfg(not(feature = "layout"))]
pub fn compare(_file: &Path) -> Result<(), String> {
    Ok(())
}
