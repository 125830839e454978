//! AMD GPUs, through HIP 5, 6 or 7: the kinds `rocm`, `rocm-managed` and `rocm-pinned`, and the
//! lanes `rocm_copy` and `rocm_ipc`. It builds without ROCm and links none of it.

mod driver;
mod error;
mod pointer;
pub mod sys;
mod virtual_memory;

use memlane_plugin_gpu::Gpu;

pub use driver::Hip;

type Plugin = Gpu<Hip>;

memlane_plugin_api::export_plugin! {
    name: "rocm",
    manifest: [
        "lane=rocm_copy",
        "lane=rocm_ipc",
        "library=libamdhip64.so.7",
        "library=libamdhip64.so.6",
        "library=libamdhip64.so.5",
        "device=/dev/kfd",
        "setting=completion choice:word|event word How the end of device work is seen: by a word that the stream writes, which costs no driver call to poll, or by an event.",
    ],
    plugin: Plugin,
    memory: Plugin,
    copier: Plugin,
    sharing: Plugin,
}
