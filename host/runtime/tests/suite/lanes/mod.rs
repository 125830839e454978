//! The whole API, written once for all lanes and kinds of memory. Rank 0 sends or initiates unless
//! a test says otherwise, and the harness checks from the counters which lane carried the bytes.

mod active;
mod all_to_all;
mod attachments;
mod bad_input;
mod budget;

mod costs;
mod crowds;
mod deliveries;
mod endpoints;
mod fabrics;
mod flow;
mod fragments;
#[cfg(target_arch = "x86_64")]
mod locks;
mod methods;
mod nic;
mod one_sided;
mod packed;
mod pushes;
mod rdma;
mod shapes;
mod siblings;
mod tagged;
mod threads;
mod waiting;
