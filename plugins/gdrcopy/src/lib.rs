//! The `gdrcopy` lane: the CPU copies to and from `cuda` memory through a mapping of the GPU's BAR.
//! That is many times faster than the driver for a few bytes, but a mapping costs about a
//! millisecond, so the host attaches only windows that are reused.

mod connection;

use std::sync::{Arc, OnceLock};

use memlane_plugin_api::abi::{
    COPIER_BY_CPU, Direction, Growable, MEMORY_COMPOSITE, MEMORY_JOINED,
};
use memlane_plugin_api::{
    Copier, CopierInfo, CopyParams, CopyQueue, Error, Facts, Host, Name, Plugin, Region, Result,
    export_plugin,
};

use connection::{Connection, Window};

struct Gdrcopy {
    /// Made on first use.
    connection: OnceLock<Result<Arc<Connection>>>,
}

impl Gdrcopy {
    fn connection(&self) -> Result<&Arc<Connection>> {
        let connection = self
            .connection
            .get_or_init(|| Connection::open().map(Arc::new));
        connection.as_ref().map_err(Error::clone)
    }
}

impl Plugin for Gdrcopy {
    fn open(_host: Host) -> Result<Self> {
        Ok(Self {
            connection: OnceLock::new(),
        })
    }

    fn probe(&self) -> Result<()> {
        self.connection().map(drop)
    }

    fn describe(&self, facts: &mut Facts<'_>) {
        match self.connection.get() {
            Some(Ok(connection)) => facts.add("driver", connection.version()),
            Some(Err(error)) => facts.add("limitation", format_args!("gdrcopy is off: {error}")),
            None => {}
        }
    }
}

impl Copier for Gdrcopy {
    type Queue = Queue;

    const ATTACHES: bool = true;

    fn copier_info(&self) -> CopierInfo {
        CopierInfo {
            flags: COPIER_BY_CPU,
            lane: Name::new("gdrcopy"),
            // Writes are posted and combined. Each read crosses the bus and back.
            latency_ns: [100, 1_000, 0],
            bandwidth: [10_000_000_000, 500_000_000, 0],
            ..CopierInfo::EMPTY
        }
    }

    fn accepts(&self, region: &Region) -> bool {
        region.kind.as_str() == "cuda"
            && region.flags & (MEMORY_COMPOSITE | MEMORY_JOINED) != MEMORY_COMPOSITE
            && !matches!(self.connection.get(), Some(Err(_)))
    }

    fn open_queue(self: &Arc<Self>, _region: &Region) -> Result<Queue> {
        Ok(Queue)
    }

    fn attach(&self, region: &Region) -> Result<u64> {
        let window = Window::open(self.connection()?, region.base, region.length)?;
        Ok(Box::into_raw(Box::new(window)) as u64)
    }

    unsafe fn detach(&self, attachment: u64) {
        // SAFETY: `attach` made this box, and the host detaches it once.
        drop(unsafe { Box::from_raw(attachment as *mut Window) });
    }
}

/// Every copy is done when its call returns.
struct Queue;

// SAFETY: no copy outlasts its call, and each is checked against its window.
unsafe impl CopyQueue for Queue {
    unsafe fn copy(&mut self, params: &CopyParams) -> Result<bool> {
        // SAFETY: the host passes what `attach` returned, and has not detached it.
        let window = unsafe { (params.attachment as *const Window).as_ref() };
        let window = window.filter(|_| params.rows <= 1);
        let (to, from, length) = (params.destination, params.source, params.width);
        // SAFETY: the caller keeps both buffers valid.
        unsafe {
            match (window, params.direction) {
                (Some(window), Direction::TO_DEVICE) => window.write(to, from as _, length),
                (Some(window), Direction::FROM_DEVICE) => window.read(to as _, from, length),
                _ => Err(Error::unsupported(
                    "any copy but one row to or from an attachment",
                )),
            }
        }?;
        Ok(true)
    }

    fn poll(&mut self) -> Result<u64> {
        Ok(0)
    }
}

export_plugin! {
    name: "gdrcopy",
    manifest: [
        "lane=gdrcopy",
        "library=libgdrapi.so.2",
        "device=/dev/gdrdrv",
    ],
    plugin: Gdrcopy,
    copier: Gdrcopy,
}
