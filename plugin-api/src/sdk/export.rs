//! The macro that makes a crate a plugin.

/// Exports a plugin: its manifest note, its entry point and its tables.
///
/// `manifest` holds the optional lines of the [manifest](crate::manifest). After `plugin`, name
/// the implementation of each table that it offers, in the order `transport`, `tag_offload`,
/// `memory`, `copier`, `sharing`. The first two are one type, and the last three are implemented by
/// the plugin type itself.
///
/// The macro also defines `LINKED`, through which a program can link the plugin in.
///
/// ```
/// use memlane_plugin_api::{Host, Plugin, Result, export_plugin};
///
/// struct Quiet;
///
/// impl Plugin for Quiet {
///     fn open(_host: Host) -> Result<Self> {
///         Ok(Quiet)
///     }
/// }
///
/// export_plugin! {
///     name: "quiet",
///     manifest: ["setting=volume integer 0 How loud it is"],
///     plugin: Quiet,
/// }
/// # fn main() { assert!(LINKED.manifest().starts_with("name=quiet\n")); }
/// ```
#[macro_export]
macro_rules! export_plugin {
    (
        name: $name:literal,
        manifest: [$($line:expr),* $(,)?],
        plugin: $plugin:ty
        $(, transport: $transport:ty $(, tag_offload: $tags:ty)?)?
        $(, memory: $memory:ty)?
        $(, copier: $copier:ty)?
        $(, sharing: $sharing:ty)?
        $(,)?
    ) => {
        /// This plugin's manifest and entry point, for a program that links it in.
        pub const LINKED: $crate::manifest::Linked = {
            const MANIFEST: &str = concat!(
                "name=", $name, "\nversion=", env!("CARGO_PKG_VERSION"), "\nabi=", $crate::abi_version!(),
                "\nentry=memlane_plugin_", $name, "\n", $($crate::__memory_line!($memory),)? $($line, "\n"),*
            );

            #[used]
            #[unsafe(link_section = ".note.memlane")]
            static NOTE: $crate::manifest::Note<{ $crate::manifest::padded_length(MANIFEST) }> =
                $crate::manifest::Note::new(MANIFEST);

            static TABLE: $crate::abi::PluginTable = $crate::abi::PluginTable {
                $(transport: &$crate::__private::transport_table::<$plugin, $transport>(),)?
                $($(tag_offload: &$crate::__private::tag_offload_table::<$transport, $tags>(),)?)?
                $(memory: &$crate::__private::memory_table::<$plugin, $memory>(),)?
                $(copier: &$crate::__private::copier_table::<$plugin, $copier>(),)?
                $(sharing: &$crate::__private::sharing_table::<$plugin, $sharing>(),)?
                ..$crate::__private::plugin_table::<$plugin>()
            };

            #[unsafe(export_name = concat!("memlane_plugin_", $name))]
            extern "C" fn entry() -> *const $crate::abi::PluginTable {
                &TABLE
            }

            $crate::__export_layout!($name);
            $crate::__install_allocator!();

            // SAFETY: the SDK made the tables.
            unsafe { $crate::manifest::Linked::new(MANIFEST, entry) }
        };
    };
}

/// The manifest line of a plugin that has a Memory table.
#[doc(hidden)]
#[macro_export]
macro_rules! __memory_line {
    ($memory:ty) => {
        "table=memory\n"
    };
}

/// Exports the ABI's layout. The symbol carries the version of `abi_stable`, whose types it uses.
#[cfg(feature = "layout")]
#[doc(hidden)]
#[macro_export]
macro_rules! __export_layout {
    ($name:literal) => {
        #[unsafe(export_name = concat!("memlane_layout_0_11_", $name))]
        extern "C" fn layout() -> $crate::layout::Layouts {
            $crate::layout::LAYOUTS
        }
    };
}

/// Without the `layout` feature there is nothing to export.
#[cfg(not(feature = "layout"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __export_layout {
    ($name:literal) => {};
}

/// Keeps the plugin from aborting an application that has used up its memory.
#[cfg(feature = "allocator")]
#[doc(hidden)]
#[macro_export]
macro_rules! __install_allocator {
    () => {
        #[global_allocator]
        static ALLOCATOR: $crate::fallback::Fallback = $crate::fallback::Fallback::ALONE;
    };
}

/// Without the `allocator` feature the program chooses.
#[cfg(not(feature = "allocator"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __install_allocator {
    () => {};
}

/// The ABI's version as a string literal, for manifests.
#[macro_export]
macro_rules! abi_version {
    () => {
        "1.1"
    };
}

#[cfg(test)]
mod tests {
    use crate::abi::{ABI_MAJOR, ABI_MINOR};

    #[test]
    fn manifests_carry_the_abi_version() {
        assert_eq!(abi_version!(), format!("{ABI_MAJOR}.{ABI_MINOR}"));
    }
}
