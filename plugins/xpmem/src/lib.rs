//! The `xpmem` lane. It carries the payload of large messages between ordinary buffers on a node,
//! which both sides copy with plain loads and stores through attachments of each other's memory.
//!
//! Touching an attachment raises `SIGBUS` once its owner has unmapped the memory or died, and
//! nothing can rule that out. So the lane is used only if the application lets `faults` catch it.

mod attachments;
mod faults;
mod job;
mod segment;
mod socket;
mod sys;
mod transport;

use std::sync::Arc;

use memlane_plugin_api::vendor::Library;
use memlane_plugin_api::{Counter, Error, Facts, Host, Plugin, Result, Status, export_plugin};

use segment::Segment;
use sys::Functions;

/// What the transports of one context share.
pub struct Xpmem {
    functions: Arc<Functions>,
    segment: Arc<Segment>,
    max_attachments: usize,
    attachments: Counter,
    attached_bytes: Counter,
    kernel_bytes: Counter,
}

impl Plugin for Xpmem {
    fn open(host: Host) -> Result<Self> {
        if !host.flag("catch_faults")? {
            let message = "a peer's death would raise SIGBUS here, so the kernel copies instead; set \
                MEMLANE_XPMEM_CATCH_FAULTS=on to let Memlane handle that signal";
            return Err(Error::new(Status::NOT_FOUND, message));
        }
        let max_attachments = host.integer("attachments")?.max(2) as usize;
        let functions = Arc::new(Functions::look_up(Library::load(&[c"libxpmem.so.0"])?)?);
        Ok(Self {
            segment: Segment::new(&functions)?,
            functions,
            max_attachments,
            attachments: host.counter("attachments"),
            attached_bytes: host.counter("attached_bytes"),
            kernel_bytes: host.counter("kernel_bytes"),
        })
    }

    fn describe(&self, facts: &mut Facts<'_>) {
        self.functions.library.report(Functions::FUNCTIONS, facts);
        facts.add("copies", "plain loads and stores, under a SIGBUS handler");
    }
}

export_plugin! {
    name: "xpmem",
    manifest: [
        "lane=xpmem",
        "library=libxpmem.so.0",
        "needs=/dev/xpmem",
        "needs=catch_faults",
        "setting=catch_faults bool false Whether Memlane may install a SIGBUS handler, without which the lane is off.",
        "setting=attachments integer 256 The most ranges of its peers' memory that a worker keeps attached.",
    ],
    plugin: Xpmem,
    transport: transport::XpmemTransport,
}
