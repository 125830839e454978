//! Address vectors: tables of names. Inserting one makes no traffic; `peers` connects at first use.

use std::collections::{BTreeSet, HashMap};
use std::ffi::c_char;

use crate::buffer::give_bytes;
use crate::domain::Domain;
use crate::error::{Code, Result, count, given, only, place, require, status};
use crate::name::{self, Digest, Name};
use crate::object::Object;
use crate::sys::*;

type Handle = Object<fid_av>;

#[derive(Default)]
pub struct Vector {
    rows: Vec<Option<Row>>,
    free: BTreeSet<usize>,
    by_digest: HashMap<Digest, usize>,
}

pub struct Row {
    pub name: Name,
    pub digest: Digest,
    /// Open MPI inserts a name many times. As in libfabric's own providers, it keeps its row.
    insertions: usize,
}

impl Vector {
    pub fn row(&self, address: u64) -> Result<&Row> {
        self.rows
            .get(address as usize)
            .and_then(Option::as_ref)
            .ok_or(Code(FI_EINVAL))
    }

    fn insert(&mut self, name: Name) -> Result<u64> {
        let digest = name.digest()?;
        let index = *self.by_digest.entry(digest).or_insert_with(|| {
            self.free.pop_first().unwrap_or_else(|| {
                self.rows.push(None);
                self.rows.len() - 1
            })
        });
        self.rows[index]
            .get_or_insert(Row {
                name,
                digest,
                insertions: 0,
            })
            .insertions += 1;
        Ok(index as u64)
    }

    /// Whether the row is free now.
    fn remove(&mut self, address: u64) -> Result<bool> {
        let slot = self.rows.get_mut(address as usize).ok_or(Code(FI_EINVAL))?;
        slot.as_mut().ok_or(Code(FI_EINVAL))?.insertions -= 1;
        let Some(row) = slot.take_if(|row| row.insertions == 0) else {
            return Ok(false);
        };
        self.by_digest.remove(&row.digest);
        Ok(self.free.insert(address as usize))
    }
}

pub unsafe extern "C" fn open(
    domain: *const Domain,
    attr: *mut fi_av_attr,
    out: *mut *mut Handle,
    context: usize,
) -> isize {
    // SAFETY: libfabric's contract.
    unsafe {
        Object::open(domain, out, |_, state| {
            let attr = place(attr)?;
            // A named one would be shared between processes.
            require(attr.name == 0, FI_ENOSYS)?;
            only(attr.flags, FI_SYMMETRIC)?;
            if attr.r#type == 0 {
                attr.r#type = FI_AV_TABLE;
            }
            let ops = table!(fi_ops { close: close });
            let vector = fid_av {
                fid: fid {
                    fclass: FI_CLASS_AV,
                    context,
                    ops,
                },
                ops: table!(fi_ops_av {
                    insert: insert,
                    remove: remove,
                    lookup: lookup,
                    straddr: describe
                }),
            };
            Ok((vector, state.resources.vectors.insert(Vector::default())))
        })
    }
}

unsafe extern "C" fn close(vector: *mut Handle) -> isize {
    // SAFETY: libfabric's contract.
    unsafe {
        Object::close(vector, |state, index| {
            state.check_unused(|endpoint| endpoint.peers.vector == Some(index))?;
            state.resources.vectors.remove(index);
            Ok(())
        })
    }
}

/// The bytes of the name at `first`, whose head tells how many they are.
///
/// # Safety
/// A name lies there during `'a`, or at least as many bytes as a head has.
unsafe fn bytes_at<'a>(first: *const u8) -> Result<&'a [u8]> {
    // SAFETY: the caller's promise.
    unsafe { items(first, Name::length(items(first, name::HEAD)?)?) }
}

unsafe extern "C" fn insert(
    vector: &Handle,
    mut next: *const u8,
    names: usize,
    addresses: *mut u64,
    flags: u64,
    codes: *mut i32,
) -> isize {
    count(|| {
        only(flags, FI_MORE | FI_SYNC_ERR)?;
        let (mut state, mut inserted) = (vector.control(), 0);
        let table = &mut state.resources.vectors[vector.index];
        for index in 0..names {
            // SAFETY: there are `names` names in a row. After a bad head, `next` stays on it, so
            // that the rest fail too.
            let address = unsafe { bytes_at(next) }.and_then(|bytes| {
                next = bytes.as_ptr_range().end;
                table.insert(Name::from_bytes(bytes)?)
            });
            inserted += usize::from(address.is_ok());
            // SAFETY: each array, if it is given, has an item for each name.
            unsafe {
                if !addresses.is_null() {
                    addresses
                        .add(index)
                        .write(address.unwrap_or(FI_ADDR_NOTAVAIL));
                }
                if flags & FI_SYNC_ERR != 0 && !codes.is_null() {
                    codes
                        .add(index)
                        .write(address.map_or_else(|Code(code)| code, |_| 0));
                }
            }
        }
        Ok(inserted)
    })
}

unsafe extern "C" fn remove(
    vector: &Handle,
    addresses: *const u64,
    length: usize,
    flags: u64,
) -> isize {
    status(|| {
        only(flags, 0)?;
        let state = &mut *vector.control();
        // SAFETY: libfabric's contract.
        for &address in unsafe { items(addresses, length) }? {
            if state.resources.vectors[vector.index].remove(address)? {
                for (_, endpoint) in &mut state.endpoints {
                    endpoint.peers.forget(vector.index, address);
                }
            }
        }
        Ok(())
    })
}

unsafe extern "C" fn lookup(
    vector: &Handle,
    address: u64,
    room: *mut u8,
    length: *mut usize,
) -> isize {
    status(|| {
        let state = vector.control();
        let name = &state.resources.vectors[vector.index].row(address)?.name;
        // SAFETY: libfabric's contract.
        unsafe { give_bytes(&name.to_bytes().unwrap_or_default(), room, place(length)?) };
        Ok(())
    })
}

unsafe extern "C" fn describe(
    _: &Handle,
    name: *const u8,
    room: *mut c_char,
    length: *mut usize,
) -> *const c_char {
    // SAFETY: libfabric's contract.
    status(|| unsafe {
        let digest = bytes_at(name).and_then(|bytes| Ok(Name::from_bytes(bytes)?.digest()?));
        let label = digest.map_or("invalid".into(), crate::directory::label);
        let text = format!("memlane://{label}");
        crate::buffer::give_text(&text, room, *given(length)?);
        *length = text.len() + 1;
        Ok(())
    });
    room
}
