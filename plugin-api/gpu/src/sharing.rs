//! The Sharing table over a [`Driver`]. An allocation is never opened in the process that owns it.

use std::sync::OnceLock;

use memlane_plugin_api::abi::{
    Direction, Growable, MEMORY_COMPOSITE, MEMORY_JOINED, MEMORY_SLOW_READS,
};
use memlane_plugin_api::{Error, Export, Name, Region, Result, Sharing, SharingInfo, Status};

use super::contexts::Context;
use super::descriptors::{Grant, random};
use super::imports::{Origin, bridge, freed};
use super::{
    Calls, DEVICE, Driver, Gpu, Mapping, Shared, VIRTUAL, VendorHandle, shield, virtual_memory,
};

/// What travels to the importer, which is on the same node.
#[repr(C)]
#[derive(Clone, Copy)]
struct Handle {
    version: u32,
    method: u32,
    /// The fields of an [`Origin`].
    origin: [u64; 4],
    /// The fields of a [`Grant`], or zeroes.
    grant: [u64; 2],
    device: [u8; 16],
    vendor: VendorHandle,
}

const VERSION: u32 = 2;
const HANDLE_LENGTH: usize = 8 + 32 + 16 + 16 + 64;

impl Handle {
    fn encode(self) -> Vec<u8> {
        // SAFETY: the sizes are equal, so the struct has no padding.
        unsafe { std::mem::transmute::<Self, [u8; HANDLE_LENGTH]>(self) }.to_vec()
    }

    fn decode(bytes: &[u8]) -> Result<(Self, Origin)> {
        let decoded = bytes.try_into().ok().and_then(|bytes| {
            // SAFETY: any bytes are valid for these integers.
            let handle = unsafe { std::mem::transmute::<[u8; HANDLE_LENGTH], Self>(bytes) };
            let [process, identity, base, length] = handle.origin;
            let sound = handle.version == VERSION && length > 0 && length <= !base;
            let origin = Origin {
                process,
                identity,
                base,
                length,
            };
            sound.then_some((handle, origin))
        });
        let message = "the handle of the GPU memory is corrupt, or from another version";
        decoded.ok_or_else(|| Error::new(Status::INVALID, message))
    }
}

/// Names this process on the node, where process ids may repeat.
fn this_process() -> Result<u64> {
    static NAME: OnceLock<Result<u64>> = OnceLock::new();
    let name = NAME.get_or_init(random).clone()?;
    Ok(name ^ u64::from(std::process::id()))
}

/// The region flags for memory of the device `uuid`, or an error if `near` cannot reach it. Ordinals
/// differ between processes. About a device that is hidden, only the driver's open can tell.
fn link_to<D: Driver>(driver: &D, near: &Context, uuid: [u8; 16]) -> Result<u64> {
    if uuid == near.device.uuid {
        return Ok(0);
    }
    for device in 0..driver.device_count()? {
        let info = driver.device_info(device)?;
        if info.uuid != uuid {
            continue;
        }
        if !driver.can_access(near.place.device, device)? {
            let (near, far) = (near.device.pci_address, info.pci_address);
            let (near, far) = (near.as_str(), far.as_str());
            let message = format!("the GPU at {near} has no peer access to the one at {far}");
            return Err(Error::new(Status::UNREACHABLE, message));
        }
        if driver.is_behind_pcie(near.place.device, device) {
            return Ok(MEMORY_SLOW_READS);
        }
    }
    Ok(0)
}

fn open<D: Driver>(handle: &Handle, origin: Origin, near: &Context) -> Result<Option<Mapping>> {
    let [socket, secret] = handle.grant;
    let grant = (socket != 0).then_some(Grant { socket, secret });
    let driver = near.enter::<D>()?;
    if let Some(grant) = grant.filter(|_| handle.method == VIRTUAL) {
        return virtual_memory::open(&*driver, near.place, grant, origin.length).map(Some);
    }
    let shared = Shared {
        method: handle.method,
        handle: handle.vendor,
        descriptor: grant
            .map(|grant| grant.fetch(0))
            .transpose()?
            .map(|(fetched, _)| fetched),
    };
    let Some(mapping) = driver.open(near.place, shared, origin.length)? else {
        return Ok(None);
    };
    // The length is only the peer's word.
    let checked = driver.range(mapping.address).and_then(|(base, length)| {
        if mapping.length > (base + length).saturating_sub(mapping.address) {
            let message = "the peer's GPU memory is shorter than its handle says";
            return Err(Error::new(Status::INVALID, message));
        }
        Ok(Some(mapping))
    });
    // SAFETY: the mapping is open in this context, and nothing else has seen it.
    checked.inspect_err(|_| unsafe { driver.close(mapping) })
}

/// The identity, address and context of an allocation of any process, as `near` can reach it.
fn reach<D: Driver>(handle: &Handle, origin: Origin, near: &'static Context) -> Result<[u64; 3]> {
    let driver = D::running()?;
    if origin.process != this_process()? {
        let open = || open::<D>(handle, origin, near);
        return (D::process().imports).map::<D>(origin, handle.method, near, open);
    }
    if !origin.exists::<D>() {
        return Err(freed());
    }
    let owner = Context::at(driver, driver.owner(origin.base)?)?;
    bridge::<D>(near, owner, origin.base, origin.length)?;
    Ok([origin.identity, origin.base, near.name])
}

// SAFETY: an import is the driver's mapping, whose length it has checked, or a live allocation of
// this process. A mapping is closed by its last user, or once its owner has freed it.
unsafe impl<D: Driver> Sharing for Gpu<D> {
    fn sharing_info(&self) -> SharingInfo {
        SharingInfo {
            lane: Name::new(D::IPC_LANE),
            bandwidth: D::BANDWIDTH[Direction::ON_DEVICE.0 as usize],
            ..SharingInfo::EMPTY
        }
    }

    fn export(&self, region: &Region) -> Result<Export> {
        let kind = region.kind.as_str();
        if kind != D::KINDS[DEVICE as usize] {
            return Err(Error::unsupported(&format!("exporting {kind} memory")));
        }
        if region.flags & (MEMORY_COMPOSITE | MEMORY_JOINED) == MEMORY_COMPOSITE {
            let what = "exporting a range that spans several allocations";
            return Err(Error::unsupported(what));
        }
        let context = Context::named::<D>(region.context)?;
        let origin = Origin {
            process: this_process()?,
            identity: region.identity,
            base: region.base,
            length: region.length,
        };
        let shared = shield::<D, _>(Calls::Refusable, || {
            context.enter::<D>()?.export(origin.base)
        })?;
        let grant = match shared.descriptor {
            // Keeping this descriptor would keep the memory after the application frees it.
            Some(_) => D::process().exports.export(move |offset| {
                let driver = context.enter_to_free::<D>()?;
                let at = (offset < origin.length && origin.exists::<D>())
                    .then(|| origin.base + offset)?;
                let length = virtual_memory::chunk_length::<D>(at)?;
                Some((driver.export(at).ok()?.descriptor?, length))
            })?,
            None => Grant::default(),
        };
        let handle = Handle {
            version: VERSION,
            method: shared.method,
            origin: [origin.process, origin.identity, origin.base, origin.length],
            grant: [grant.socket, grant.secret],
            device: region.device,
            vendor: shared.handle,
        };
        Ok(Export {
            id: grant.secret,
            handle: handle.encode(),
        })
    }

    fn release_export(&self, id: u64) {
        D::process().exports.withdraw(id);
    }

    fn import(&self, handle: &[u8], near: &Region) -> Result<Region> {
        let (handle, origin) = Handle::decode(handle)?;
        let near = Context::named::<D>(near.context)?;
        let (flags, [identity, base, context]) = shield::<D, _>(Calls::Refusable, || {
            let flags = link_to(D::running()?, near, handle.device)?;
            reach::<D>(&handle, origin, near).map(|reached| (flags, reached))
        })?;
        Ok(Region {
            flags,
            base,
            length: origin.length,
            identity,
            context,
            device: handle.device,
            kind: Name::new(D::KINDS[DEVICE as usize]),
            ..Region::EMPTY
        })
    }

    unsafe fn close_import(&self, mapped: &Region) {
        let close = || D::process().imports.release::<D>(mapped.identity, false);
        shield::<D, _>(Calls::Routine, close);
    }

    unsafe fn retire_import(&self, mapped: &Region) {
        D::process().imports.release::<D>(mapped.identity, true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn handle(origin: [u64; 4]) -> Handle {
        Handle {
            version: VERSION,
            method: 2,
            origin,
            grant: [0; 2],
            device: [7; 16],
            vendor: VendorHandle([9; 64]),
        }
    }

    #[test]
    fn cut_newer_and_wrapping_handles_are_refused() {
        let good = handle([1, 2, 4096, 100]);
        let bytes = good.encode();
        assert_eq!(Handle::decode(&bytes).unwrap().1.length, 100);
        for length in 0..bytes.len() {
            assert!(Handle::decode(&bytes[..length]).is_err());
        }
        assert!(Handle::decode(&Handle { version: 3, ..good }.encode()).is_err());
        assert!(Handle::decode(&handle([1, 2, 4096, u64::MAX]).encode()).is_err());
    }

    #[test]
    fn only_a_later_overlapping_allocation_of_the_same_process_replaces_another() {
        let origin = |fields| Handle::decode(&handle(fields).encode()).unwrap().1;
        let old = origin([1, 5, 1000, 100]);
        assert!(origin([1, 6, 1099, 100]).replaces(&old));
        assert!(!origin([1, 6, 1100, 100]).replaces(&old));
        assert!(!origin([1, 4, 1000, 100]).replaces(&old));
        assert!(!origin([2, 6, 1000, 100]).replaces(&old));
        assert!(!origin([1, 1 << 62, 1000, 200]).replaces(&old));
    }
}
