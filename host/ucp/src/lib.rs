//! `libucp.so.0`: UCX's UCP interface on Memlane's runtime. It translates, and does no matching.
//!
//! Each entry is documented in UCX's `ucp.h`, and its caller keeps to that: handles are live, and
//! pointers are valid. No code runs before the first call.
//!
//! | Module | Job |
//! |---|---|
//! | `sys`, `status` | UCX's structs, constants and codes |
//! | `config`, `variables` | `UCX_` variables, as Memlane's settings |
//! | `context`, `worker`, `lock`, `wakeup` | Contexts and workers; threads; progress; sleeping |
//! | `request`, `datatype` | What every operation has: its request, its callback and its buffer |
//! | `endpoint`, `peers`, `listener`, `flush` | Endpoints, their pairing, and their ends |
//! | `tag`, `active`, `stream` | The three kinds of message |
//! | `inbound`, `block` | What travels as this library's own active messages, and memory for it |
//! | `memory`, `rma` | Memory handles and keys; puts, gets and atomics |
//! | `legacy`, `report` | The older forms of calls; what is asked for people to read |
//! | `bypass` | The warning for an MPI rank that has not used Memlane |

mod active;
mod block;
mod bypass;
mod config;
mod context;
mod datatype;
mod endpoint;
mod flush;
mod inbound;
mod legacy;
mod listener;
mod lock;
mod memory;
mod peers;
mod report;
mod request;
mod rma;
mod status;
mod stream;
mod sys;
mod tag;
mod variables;
mod wakeup;
mod worker;

#[global_allocator]
static ALLOCATOR: memlane::ReserveAllocator = memlane::ReserveAllocator;
