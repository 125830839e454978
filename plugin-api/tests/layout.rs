//! The comparison of layouts tells growth from change.

use memlane_plugin_api::layout::{LAYOUTS, Layouts, compare};

/// The layouts of an ABI whose `KindInfo` has these fields after its size.
macro_rules! kind_info {
    ($module:ident { $($field:ident: $type:ty),* }) => {
        #[allow(dead_code)]
        mod $module {
            #[repr(C)]
            #[derive(abi_stable::StableAbi)]
            #[sabi(kind(Prefix))]
            pub struct KindInfo {
                #[sabi(last_prefix_field)]
                pub size: u64,
                $(pub $field: $type),*
            }
            memlane_plugin_api::__layouts!(KindInfo KindInfo_Prefix);
        }
    };
}

kind_info!(shorter { flags: u64 });
kind_info!(longer {
    flags: u64,
    name: memlane_plugin_api::Name,
    more: u64
});
kind_info!(retyped {
    flags: i64,
    name: memlane_plugin_api::Name
});
kind_info!(swapped {
    name: memlane_plugin_api::Name,
    flags: u64
});

#[test]
fn shorter_and_longer_structs_pass_and_changed_ones_fail() {
    let both_ways = |other: Layouts| [compare(LAYOUTS, other), compare(other, LAYOUTS)];
    assert_eq!(both_ways(shorter::LAYOUTS), [Ok(()), Ok(())]);
    assert_eq!(both_ways(longer::LAYOUTS), [Ok(()), Ok(())]);
    for changed in [retyped::LAYOUTS, swapped::LAYOUTS] {
        assert!(both_ways(changed).iter().all(Result::is_err));
        let why = compare(LAYOUTS, changed).unwrap_err();
        assert!(
            why.contains("`KindInfo`") && why.contains("`flags`"),
            "{why}"
        );
    }
}
