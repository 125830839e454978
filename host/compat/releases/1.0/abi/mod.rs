mod copier;
mod growth;
mod memory;
mod plugin;
mod sharing;
mod status;
mod tags;
mod transport;

pub use copier::*;
pub use growth::Growable;
pub use memory::*;
pub use plugin::*;
pub use sharing::*;
pub use status::*;
pub use tags::*;
pub use transport::*;

pub const ABI_MAJOR: u32 = 1;
pub const ABI_MINOR: u32 = 0;

memlane_plugin_api::__layouts! {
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
