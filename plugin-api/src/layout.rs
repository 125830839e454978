//! The layout of the ABI as `abi_stable` records it, and the comparison of two versions of it.
//! Names of fields and parameters count as layout.

use abi_stable::abi_stability::abi_checking::check_layout_compatibility;
use abi_stable::std_types::RSlice;
use abi_stable::type_layout::{TLField, TypeLayout};

/// The layout of a reference to each struct that can grow. They lead to all the other types.
pub type Layouts = RSlice<'static, &'static TypeLayout>;

/// Defines `LAYOUTS` for the growable structs that are in scope.
///
/// Where one is pointed to, it stands only for its name: either side may have the longer version,
/// which `abi_stable` accepts only at the top of a comparison.
#[doc(hidden)]
#[macro_export]
macro_rules! __layouts {
    ($($name:ident $fields:ident),* $(,)?) => {
        /// This version's layout.
        pub const LAYOUTS: $crate::layout::Layouts = abi_stable::std_types::RSlice::from_slice(&[
            $(<abi_stable::prefix_type::PrefixRef<$fields> as abi_stable::StableAbi>::LAYOUT),*
        ]);

        mod opaque {$(
            #[repr(C)]
            #[derive(abi_stable::StableAbi)]
            pub struct $name;
        )*}

        $(
            // SAFETY: these layouts are only compared; nothing is cast on the strength of them.
            unsafe impl abi_stable::abi_stability::GetStaticEquivalent_ for $name {
                type StaticEquivalent = Self;
            }
            // SAFETY: as above.
            unsafe impl abi_stable::StableAbi for $name {
                type IsNonZeroType = abi_stable::type_level::bools::False;
                const LAYOUT: &'static abi_stable::type_layout::TypeLayout =
                    <opaque::$name as abi_stable::StableAbi>::LAYOUT;
            }
        )*
    };
}

use crate::abi::*;
__layouts! {
    HostTable HostTable_Prefix, PluginTable PluginTable_Prefix,
    TransportTable TransportTable_Prefix, TransportInfo TransportInfo_Prefix,
    EventTable EventTable_Prefix, TransferParams TransferParams_Prefix,
    AtomicParams AtomicParams_Prefix, MemoryTable MemoryTable_Prefix, KindInfo KindInfo_Prefix,
    DeviceInfo DeviceInfo_Prefix, Allocation Allocation_Prefix, Region Region_Prefix,
    CopierTable CopierTable_Prefix, CopierInfo CopierInfo_Prefix, CopyParams CopyParams_Prefix,
    SharingTable SharingTable_Prefix, SharingInfo SharingInfo_Prefix,
    TagOffloadTable TagOffloadTable_Prefix, TagInfo TagInfo_Prefix, TagCounters TagCounters_Prefix,
    TagSendParams TagSendParams_Prefix, TagReceiveParams TagReceiveParams_Prefix,
    TagMessage TagMessage_Prefix,
}

/// The name and the fields of the struct behind one of the [`Layouts`].
pub fn target(reference: &TypeLayout) -> (&'static str, Vec<TLField>) {
    let fields = |layout: &TypeLayout| layout.get_fields().into_iter().flat_map(|f| f.iter());
    let target = reference
        .phantom_fields()
        .get(0)
        .map(|field| field.layout());
    target.map_or(("", Vec::new()), |target| {
        (target.name(), fields(target).collect())
    })
}

/// Checks that, of each struct that both sides know, the shorter is the start of the longer.
pub fn compare(ours: Layouts, theirs: Layouts) -> Result<(), String> {
    for &our in ours {
        let (name, our_fields) = target(our);
        let Some(&their) = theirs.iter().find(|their| target(their).0 == name) else {
            continue;
        };
        let their_fields = target(their).1;
        let (shorter, longer) = match our_fields.len() <= their_fields.len() {
            true => (our, their),
            false => (their, our),
        };
        if check_layout_compatibility(shorter, longer).is_err() {
            let mut pairs = our_fields.iter().zip(&their_fields);
            let changed = pairs.find(|(our, their)| our.to_string() != their.to_string());
            let place = changed.map_or(String::new(), |pair| format!(" at `{}`", pair.0.name()));
            return Err(format!(
                "its `{name}` differs from this release's{place}; rebuild it with this SDK"
            ));
        }
    }
    Ok(())
}
