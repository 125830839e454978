//! What the emulated machine is like. Each setting comes from `GPU_EMULATOR_NAME` and can be changed
//! through the control interface.

use std::path::PathBuf;
use std::time::Duration;

pub const PREFIX: &str = "GPU_EMULATOR_";

pub struct Settings {
    pub devices: usize,
    pub memory: usize,
    pub peer_access: bool,
    /// NVLink or Infinity Fabric, and not PCIe.
    pub fast_links: bool,
    pub hmm: bool,
    pub delay: Duration,
    pub seed: u64,
    /// Hardware queues that the streams share; 0 gives each stream its own.
    pub queues: u64,
    pub paused: bool,
    pub stream_memops: bool,
    pub dma_buf: bool,
    pub rdma_ordering: bool,
    pub gdrdrv: bool,
    pub gdrcopy_dma_buf: bool,
    pub forbid_null_stream: bool,
    pub failures: Vec<Failure>,
    pub reports: Option<PathBuf>,
}

/// Makes `times` calls of a function return `code`, after letting `skip` through.
pub struct Failure {
    pub function: String,
    pub code: i32,
    pub skip: u64,
    pub times: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            devices: 2,
            memory: 16 << 30,
            peer_access: true,
            fast_links: true,
            hmm: false,
            delay: Duration::from_micros(200),
            seed: 1,
            queues: 0,
            paused: false,
            stream_memops: true,
            dma_buf: true,
            rdma_ordering: false,
            gdrdrv: true,
            gdrcopy_dma_buf: false,
            forbid_null_stream: false,
            failures: Vec::new(),
            reports: None,
        }
    }
}

impl Settings {
    /// `None` if the name or the value is wrong.
    pub fn set(&mut self, name: &str, value: &str) -> Option<()> {
        let flag = || ["0", "1"].contains(&value).then_some(value == "1");
        match name {
            "DEVICES" => self.devices = value.parse().ok().filter(|&count| count <= 64)?,
            "MEMORY" => self.memory = value.parse().ok()?,
            "PEER_ACCESS" => self.peer_access = flag()?,
            "FAST_LINKS" => self.fast_links = flag()?,
            "HMM" => self.hmm = flag()?,
            "DELAY_US" => self.delay = Duration::from_micros(value.parse().ok()?),
            "SEED" => self.seed = value.parse().ok()?,
            "QUEUES" => self.queues = value.parse().ok()?,
            "PAUSED" => self.paused = flag()?,
            "STREAM_MEMOPS" => self.stream_memops = flag()?,
            "DMA_BUF" => self.dma_buf = flag()?,
            "RDMA_ORDERING" => self.rdma_ordering = flag()?,
            "GDRDRV" => self.gdrdrv = flag()?,
            "GDRCOPY_DMA_BUF" => self.gdrcopy_dma_buf = flag()?,
            "FORBID_NULL_STREAM" => self.forbid_null_stream = flag()?,
            "FAIL" if value.is_empty() => self.failures.clear(),
            "FAIL" => {
                for failure in value.split(',') {
                    self.failures.push(Failure::parse(failure)?);
                }
            }
            "REPORTS" => self.reports = Some(value.into()),
            _ => return None,
        }
        Some(())
    }
}

impl Failure {
    /// `FUNCTION:CODE[:SKIP[:TIMES]]`
    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split(':');
        Some(Self {
            function: crate::ledger::plain_name(fields.next()?).into(),
            code: fields.next()?.parse().ok()?,
            skip: fields.next().map_or(Ok(0), str::parse).ok()?,
            times: fields.next().map_or(Ok(u64::MAX), str::parse).ok()?,
        })
    }
}
