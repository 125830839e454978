//! Reaches memory that the CPU may not touch, through a Memory table and a Copier table.

use std::ffi::c_void;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use memlane_plugin_api::abi::*;

use super::case::{Checked, Stage, Stop, require};
use super::loaded::{Loaded, call, succeeded, unless};

/// The length of the buffers that cases allocate.
pub const LENGTH: usize = 2 << 20;

/// A plugin's Memory table.
#[derive(Clone, Copy)]
pub struct Memory {
    pub plugin: &'static Loaded,
    pub table: MemoryTable,
}

impl Memory {
    pub fn of(plugin: &'static Loaded) -> Option<Self> {
        plugin.tables.memory.map(|table| Self { plugin, table })
    }

    pub fn kinds(&self) -> Checked<Vec<KindInfo>> {
        let mut kinds = Vec::new();
        loop {
            let mut kind = KindInfo::EMPTY;
            match call!(
                self.table.kind,
                self.plugin.instance,
                kinds.len() as u32,
                &mut kind
            ) {
                Status::NOT_FOUND => return Ok(kinds),
                status => succeeded("kind", status)?,
            }
            kinds.push(kind);
            require!(kinds.len() < 1000, "`kind` never returns `NOT_FOUND`");
        }
    }

    pub fn classify(&self, address: u64) -> Checked<Option<Allocation>> {
        let mut allocation = Allocation::EMPTY;
        match call!(
            self.table.classify,
            self.plugin.instance,
            address,
            1,
            &mut allocation
        ) {
            Status::NOT_FOUND => Ok(None),
            status => succeeded("classify", status).map(|()| Some(allocation)),
        }
    }

    /// A new allocation of `LENGTH` bytes, described as the host would describe it.
    pub fn allocate(&self, kind: usize) -> Checked<Region> {
        if self.table.allocate.is_none() {
            return Err(Stop::Skip(
                "the plugin cannot allocate memory to check with".into(),
            ));
        }
        let (instance, mut address) = (self.plugin.instance, 0);
        let status = call!(
            self.table.allocate,
            instance,
            kind as u32,
            CURRENT_DEVICE,
            LENGTH as u64,
            &mut address
        );
        unless(Status::UNSUPPORTED, "allocate", status)?;
        let info = self.kinds()?[kind];
        let found = self
            .classify(address)?
            .filter(|found| found.kind as usize == kind);
        require!(
            found.is_some(),
            "new {:?} memory is not classified as that kind",
            info.name
        );
        let found = found.unwrap_or_default();
        let mut region = Region {
            flags: info.flags | u64::from(found.flags),
            base: found.base,
            length: found.length,
            identity: found.identity,
            kind: info.name,
            ..Region::EMPTY
        };
        require!(
            region.base == address && region.contains(address, LENGTH as u64),
            "`classify` gives the wrong extent"
        );
        succeeded(
            "describe",
            call!(self.table.describe, instance, &mut region),
        )?;
        Ok(region)
    }

    /// One allocation of each kind that can be allocated.
    pub fn allocate_each(&self) -> Checked<Vec<(usize, Region)>> {
        let (mut regions, mut skip) = (Vec::new(), Stop::Skip("the plugin has no kinds".into()));
        for kind in 0..self.kinds()?.len() {
            match self.allocate(kind) {
                Ok(region) => regions.push((kind, region)),
                Err(why @ Stop::Skip(_)) => skip = why,
                Err(stop) => return Err(stop),
            }
        }
        if regions.is_empty() {
            Err(skip)
        } else {
            Ok(regions)
        }
    }

    pub fn free(&self, region: &Region) -> Checked {
        succeeded("free", call!(self.table.free, self.plugin.instance, region))
    }

    /// Runs `work` with the region's context current.
    pub fn inside<T>(&self, region: &Region, work: impl FnOnce() -> T) -> Checked<T> {
        if self.table.enter.is_none() {
            return Ok(work());
        }
        succeeded(
            "enter",
            call!(self.table.enter, self.plugin.instance, region.context),
        )?;
        let result = work();
        succeeded(
            "leave",
            call!(self.table.leave, self.plugin.instance, region.context),
        )
        .map(|()| result)
    }
}

/// A copy queue for one region's context.
pub struct Queue {
    pub table: CopierTable,
    pub info: CopierInfo,
    /// Goes with every copy.
    pub attachment: u64,
    raw: *mut c_void,
    pending: u64,
    patience: Duration,
}

impl Queue {
    /// `None` if the plugin does not copy this kind of memory.
    pub fn open(stage: &Stage, plugin: &Loaded, region: &Region) -> Checked<Option<Self>> {
        let Some(table) = plugin.tables.copier else {
            return Ok(None);
        };
        if call!(table.accepts, plugin.instance, region) != Status::OK {
            return Ok(None);
        }
        let (mut raw, mut info) = (ptr::null_mut(), CopierInfo::EMPTY);
        succeeded("info", call!(table.info, plugin.instance, &mut info))?;
        succeeded("open", call!(table.open, plugin.instance, region, &mut raw))?;
        Ok(Some(Self {
            table,
            info,
            attachment: 0,
            raw,
            pending: 0,
            patience: stage.patience,
        }))
    }

    pub fn offers(&self, direction: Direction) -> bool {
        self.info.bandwidth[direction.0 as usize] != 0
    }

    /// The buffers must stay valid until `wait` returns.
    pub fn start(&mut self, params: CopyParams) -> Checked {
        let params = CopyParams {
            attachment: self.attachment,
            ..params
        };
        match call!(self.table.copy, self.raw, &params) {
            Status::PENDING => self.pending += 1,
            status => succeeded("copy", status)?,
        }
        Ok(())
    }

    pub fn wait(&mut self) -> Checked {
        let deadline = Instant::now() + self.patience;
        loop {
            let (idle, mut ended) = (self.pending == 0, 0);
            succeeded("poll", call!(self.table.poll, self.raw, &mut ended))?;
            require!(
                ended <= self.pending,
                "`poll` counts {ended} copies of {} pending",
                self.pending
            );
            self.pending -= ended;
            if idle {
                return Ok(());
            }
            require!(
                Instant::now() < deadline,
                "a copy did not end in {:?}",
                self.patience
            );
            thread::sleep(Duration::from_micros(50));
        }
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Checked {
        self.start(row(
            Direction::TO_DEVICE,
            address,
            bytes.as_ptr() as u64,
            bytes.len(),
        ))?;
        self.wait()
    }

    pub fn read(&mut self, address: u64, length: usize) -> Checked<Vec<u8>> {
        let mut bytes = vec![0xee; length];
        self.start(row(
            Direction::FROM_DEVICE,
            bytes.as_mut_ptr() as u64,
            address,
            length,
        ))?;
        self.wait().map(|()| bytes)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        call!(self.table.close, self.raw);
    }
}

/// A copy of one row.
pub fn row(direction: Direction, destination: u64, source: u64, width: usize) -> CopyParams {
    CopyParams {
        direction,
        destination,
        source,
        width: width as u64,
        ..CopyParams::EMPTY
    }
}

/// Reads and writes one kind of memory, by the CPU where that may.
pub struct Access(Option<Queue>);

impl Access {
    pub fn to(stage: &Stage, plugin: &Loaded, region: &Region) -> Checked<Self> {
        if region.is_host_accessible() {
            return Ok(Self(None));
        }
        let none = || Stop::Skip(format!("nothing here copies {:?} memory", region.kind));
        Ok(Self(Some(
            Queue::open(stage, plugin, region)?.ok_or_else(none)?,
        )))
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Checked {
        match &mut self.0 {
            Some(queue) => return queue.write(address, bytes),
            // SAFETY: the plugin says that the CPU may use this memory, which is being checked.
            None => unsafe { (address as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) },
        }
        Ok(())
    }

    pub fn read(&mut self, address: u64, length: usize) -> Checked<Vec<u8>> {
        match &mut self.0 {
            Some(queue) => queue.read(address, length),
            // SAFETY: as in `write`.
            None => Ok(unsafe { std::slice::from_raw_parts(address as *const u8, length) }.into()),
        }
    }
}
