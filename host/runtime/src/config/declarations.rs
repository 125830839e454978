//! The runtime's own settings, in the form in which plugins declare theirs:
//! `NAME TYPE DEFAULT HELP…`. `docs/settings.md` is generated from them.

pub(super) const RUNTIME: &[&str] = &[
    "log choice:off|error|warn|info|debug|trace warn The least important messages that are shown \
     on standard error.",
    "transports list all The lanes that may be used, by lane or plugin name. A leading `^` \
     excludes them instead.",
    "plugins list all The plugins that may be loaded. A leading `^` excludes them instead.",
    "plugin_path text - Folders that are searched for plugins before the installed ones, \
     separated by colons.",
    "net_devices list - The network devices that may be used, such as `eth0` or `mlx5_0:1`. \
     Empty means all.",
    "peer_timeout duration 30s How long the network may stay silent before a peer counts as dead.",
    "stall_warning duration 10s How long flow control or a connection may hold a send before a warning \
     says so. 0 means never.",
    "stats bool false Print the counters when the context ends, or at exit.",
    "eager_limit size|auto auto The longest message that is sent without waiting for its receive.",
    "device_eager_limit size|auto auto A lower limit for device memory. With `auto`, 1KiB for a \
     buffer that the peer can map, unless `eager_limit` is set.",
    "tuned_lanes text - Measured costs, as `memlane tune` writes them: `LANE latency=TIME \
     bandwidth=SIZE eager_limit=SIZE`, with commas between lanes.",
    "tuned_machine text - The kind of machine that `tuned_lanes` was measured on. On another, that \
     is ignored with a warning.",
    "unexpected_budget size|auto auto The unreceived data that a worker holds for all its peers \
     before they send only envelopes. With `auto`, a quarter of the memory that the process may use.",
    "unexpected_limit size|auto auto The same for each peer, in place of the budget.",
    "endpoint_limit integer 1048576 The most endpoints that one worker may have.",
    "request_limit integer 16777216 The most requests that one worker may have, pending or with a \
     result that has not been taken.",
    "tag_offload bool false Let a NIC match tags, where both sides have one that can.",
    "tag_offload_min_size size|auto auto The shortest receive that such a NIC is given. With \
     `auto`, those that it can fill without a copy.",
    "spin_time duration 3us How long a wait spins before it starts to yield the CPU.",
    "yield_time duration 1ms How long a wait yields the CPU before it sleeps.",
    "nic_atomics bool true Have a NIC carry out the atomics on registered memory, so that they need no progress of its owner.",
    "atomics32 bool true Let peers use 32-bit atomics on this process's memory. A NIC that has \
     only those of 64 bits, as every `verbs` one does, is given atomics only if this is off.",
    "staging_size size 512KiB The size of each piece when device memory is staged through the host.",
    "strict_routes bool false Fail instead of staging large device messages through the host.",
    "halo_streams bool false Order halo exchanges of device memory on the application's stream, \
     so that the host never waits for them.",
    "halo_claim_size size 1MiB How much of a halo's send buffer the calling thread takes back from \
     its neighbours' caches before it is packed. Set 0 if several threads pack.",
    "allocation_cache_entries integer 4096 How many device allocations are remembered.",
    "import_cache_size size 1024GiB How much of peers' device memory stays mapped. 0 closes each \
     import before its request completes.",
    "import_cache_age duration 3600s How long an unused import stays mapped, if its memory is not \
     freed first.",
    "free_check_interval duration 200ms How often progress asks the driver whether device memory \
     that is mapped, pinned or registered has been freed.",
    "pin_cache_size size 128MiB How much device memory stays pinned for reuse.",
    "registration_cache_size size|auto auto How much of the application's host memory a worker keeps \
     registered with NICs. With `auto`, 2GiB, but at most an eighth of the memory that the process may \
     use and a quarter of what it may lock.",
    "trial bool true Try each plugin file in a helper process before loading it.",
    "trial_timeout duration 15s How long a plugin's trial may take before the plugin is rejected.",
    "trial_cache text - The folder that remembers the verdicts of trials. Empty means a private \
     folder on this node.",
    "allow_writable_plugins bool false Load plugin files that any user could have written or \
     replaced.",
];
