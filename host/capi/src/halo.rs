//! Halo plans.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_void};

use memlane::{Halo, HaloOptions, HaloSegment, Result};

use crate::argument::{Growable, array, c_string, growable, input, known_flags, required};
use crate::group::{group_of, memlane_group_t};
use crate::handle::{self, Kind, Opaque};
use crate::memory::{memlane_alloc_params_t, placement};
use crate::report::visit_each;
use crate::status::{guard, invalid, memlane_status_t};

/// An exchange with fixed neighbours, which owns its buffers. Each round: get the send buffer, pack
/// it, start, compute, wait, and unpack. Neighbours give the same item size in each round.
///
/// With device memory, all of that is in the order of one stream. Unless MEMLANE_HALO_STREAMS is
/// set, starting also blocks the host until the stream has packed, and waiting until the neighbours
/// have.
///
/// A call that is refused changes nothing. After any other error the plan keeps failing, and so do
/// its neighbours'.
pub struct memlane_halo_t(UnsafeCell<Halo>);

impl Opaque for memlane_halo_t {
    const KINDS: &[Kind] = &[Kind::Halo];
    const NAME: &str = "halo plan";
}

#[inline(always)]
fn halo_of<'call>(halo: *mut memlane_halo_t) -> Result<&'call mut Halo> {
    // SAFETY: by the header's rules, one thread at a time uses it, and it calls no application code.
    Ok(unsafe { &mut *handle::get(halo)?.0.get() })
}

/// Consecutive items of a halo buffer that go to one rank, or come from it.
#[repr(C)]
pub struct memlane_halo_segment_t {
    pub rank: i64,
    /// It may be zero.
    pub count: usize,
}

/// Halo flag: do without one receive buffer, so that host data on this node is not copied at all.
/// Each segment is then found with memlane_halo_received().
pub const MEMLANE_HALO_IN_PLACE: u64 = 1;

/// For memlane_halo_create().
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_halo_params_t {
    pub size: u64,
    /// MEMLANE_HALO_* flags.
    pub flags: u64,
    /// The item size that the buffers have room for at first. Neighbours give the same. Zero means 8.
    pub item_size: usize,
    /// Where the buffers lie. Null means host memory.
    pub memory: *const memlane_alloc_params_t,
}

/// The route between this rank and one neighbour.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_halo_route_t {
    pub size: u64,
    pub rank: i64,
    /// How its data gets here: "in_place", "copy", "put" or "staged".
    pub method: *const c_char,
    /// The lanes that carry it, separated by commas.
    pub lanes: *const c_char,
    /// Why it is not mapped. Empty if it is.
    pub note: *const c_char,
}
growable!(memlane_halo_params_t, memlane_halo_route_t);

fn segments(list: &[memlane_halo_segment_t], name: &str) -> Result<Vec<HaloSegment>> {
    let convert = |&memlane_halo_segment_t { rank, count }| match rank.try_into() {
        Ok(rank) => Ok(HaloSegment::new(rank, count)),
        Err(_) => Err(invalid(format!("`{name}` names rank {rank}"))),
    };
    list.iter().map(convert).collect()
}

/// # Safety
/// The header's rules for structs.
unsafe fn options(params: *const memlane_halo_params_t) -> Result<HaloOptions> {
    // SAFETY: the caller's promise.
    let params = unsafe { input(params, "params") }?;
    known_flags(params.flags, MEMLANE_HALO_IN_PLACE)?;
    // SAFETY: as above.
    let (kind, device) = unsafe { placement(params.memory) }?;
    let mut options = HaloOptions::new().memory(kind, device);
    if params.item_size > 0 {
        options = options.item_size(params.item_size);
    }
    if params.flags & MEMLANE_HALO_IN_PLACE != 0 {
        options = options.in_place();
    }
    Ok(options)
}

/// Makes a plan. `sends` and `receives` list the segments of the two buffers in order. Either may be
/// empty, and may name a rank several times or name this one: a rank's n-th segment for another is
/// the other's n-th from it. Every rank calls this, but it waits only for the ranks that it lists.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_halo_create(
    group: *mut memlane_group_t,
    sends: *const memlane_halo_segment_t,
    send_count: usize,
    receives: *const memlane_halo_segment_t,
    receive_count: usize,
    params: *const memlane_halo_params_t,
    halo: Option<&mut *mut memlane_halo_t>,
) -> memlane_status_t {
    // SAFETY: the header's rules for structs, and the caller passes that many segments.
    guard(|| unsafe {
        let group = group_of(group)?;
        let lists = [
            (sends, send_count, "sends"),
            (receives, receive_count, "receives"),
        ];
        let lists = lists.map(|(list, count, name)| (array(list.cast(), count, name), name));
        let checked = (|| {
            let [sends, receives] = lists.clone().map(|(list, name)| segments(list?, name));
            Ok((required(halo, "halo")?, options(params)?, sends?, receives?))
        })();
        let (halo, options, sends, receives) = checked.inspect_err(|error| {
            let listed = lists
                .iter()
                .flat_map(|(list, _)| list.clone().unwrap_or_default());
            let ranks = listed.filter_map(|segment| segment.rank.try_into().ok());
            group.decline_halo(&Vec::from_iter(ranks), error);
        })?;
        let made = group.halo(&sends, &receives, &options)?;
        *halo = handle::insert(memlane_halo_t(UnsafeCell::new(made)))?;
        Ok(())
    })
}

/// Waits for the stream, and frees the plan and its buffers. A stream that has waited two seconds for
/// a round that a neighbour has not begun is released without the data.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_halo_destroy(halo: *mut memlane_halo_t) -> memlane_status_t {
    guard(|| handle::destroy(halo))
}

/// The buffer to pack for the next round: the segments in order, without gaps. It takes turns
/// between two addresses. If the items do not fit, the buffers grow and move. That waits for the
/// stream and for the neighbours, which grow in the same round, and it ends the last round's
/// received data.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_halo_send_buffer(
    halo: *mut memlane_halo_t,
    item_size: usize,
    buffer: Option<&mut *mut c_void>,
) -> memlane_status_t {
    guard(|| {
        let buffer = required(buffer, "buffer")?;
        *buffer = halo_of(halo)?.send_buffer(item_size)?.cast();
        Ok(())
    })
}

/// Starts a round after the work that is in `stream`, and ends the last round's received data.
/// `stream` is a CUstream or hipStream_t; null is the default stream. A host plan ignores it. This
/// call and memlane_halo_wait() refuse a stream that is capturing a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_halo_start(
    halo: *mut memlane_halo_t,
    item_size: usize,
    stream: *mut c_void,
) -> memlane_status_t {
    // SAFETY: the caller passes a live stream.
    guard(|| unsafe { halo_of(halo)?.start_on(item_size, stream) })
}

/// Ends the round. Work that is put into `stream` afterwards sees the received data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_halo_wait(
    halo: *mut memlane_halo_t,
    stream: *mut c_void,
) -> memlane_status_t {
    // SAFETY: the caller passes a live stream.
    guard(|| unsafe { halo_of(halo)?.wait_on(stream) })
}

/// What the last round received: the segments in order, without gaps. It takes turns between at most
/// two addresses. A plan with MEMLANE_HALO_IN_PLACE has no such buffer.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_halo_receive_buffer(
    halo: *mut memlane_halo_t,
    buffer: Option<&mut *const c_void>,
) -> memlane_status_t {
    guard(|| {
        let buffer = required(buffer, "buffer")?;
        *buffer = halo_of(halo)?.receive_buffer()?.cast();
        Ok(())
    })
}

/// One segment of what the last round received, by its place in `receives`.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_halo_received(
    halo: *mut memlane_halo_t,
    segment: usize,
    data: Option<&mut *const c_void>,
) -> memlane_status_t {
    guard(|| {
        let data = required(data, "data")?;
        *data = halo_of(halo)?.received(segment)?.cast();
        Ok(())
    })
}

/// Whether the plan has failed, without waiting. A failure releases the stream, which then runs on
/// with wrong data: so ask after synchronising the stream, before trusting its results.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_halo_check(halo: *mut memlane_halo_t) -> memlane_status_t {
    guard(|| halo_of(halo)?.check())
}

/// Waits until the stream has run all that the plan has put into it, and then checks.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_halo_synchronize(halo: *mut memlane_halo_t) -> memlane_status_t {
    guard(|| halo_of(halo)?.synchronize())
}

/// Visits the route to each neighbour. `visit_blocking` may be null; it is told why the host waits
/// in each round, unless only the stream does. That is certain once the first round has started.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_halo_routes(
    halo: *mut memlane_halo_t,
    visit: Option<unsafe extern "C" fn(route: *const memlane_halo_route_t, argument: *mut c_void)>,
    visit_blocking: Option<unsafe extern "C" fn(reason: *const c_char, argument: *mut c_void)>,
    argument: *mut c_void,
) -> memlane_status_t {
    // SAFETY: the application's own functions and argument.
    guard(|| unsafe {
        let report = halo_of(halo)?.routes()?;
        visit_each(report.routes, visit, argument, |route, strings| {
            memlane_halo_route_t {
                rank: route.rank as i64,
                method: strings.add(route.method.name()),
                lanes: strings.add(route.lanes.join(",")),
                note: strings.add(route.note),
                ..Growable::EMPTY
            }
        })?;
        if let Some((visit, reason)) = visit_blocking.zip(report.blocking) {
            visit(c_string(reason).as_ptr(), argument);
        }
        Ok(())
    })
}
