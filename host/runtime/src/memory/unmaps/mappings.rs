//! Finds the mapping that an address lies in.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

#[derive(Debug, PartialEq)]
pub struct Mapping {
    pub range: Range<u64>,
    /// It is anonymous, private, readable and writable.
    pub is_plain: bool,
}

pub fn around(address: u64) -> Option<Mapping> {
    let maps = File::open("/proc/thread-self/maps").ok()?;
    query(&maps, address).or_else(|| search(maps, address))
}

/// Since Linux 6.11.
fn query(maps: &File, address: u64) -> Option<Mapping> {
    const PROCMAP_QUERY: u64 = 0xc068_6611;
    const READABLE_AND_WRITABLE: u64 = 3;
    const SHARED: u64 = 8;
    // A `struct procmap_query`.
    let mut words = [0_u64; 13];
    (words[0], words[2]) = (size_of_val(&words) as u64, address);
    // SAFETY: the struct has its size, and asks for no name.
    let code = unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY as _, words.as_mut_ptr()) };
    let (flags, inode) = (words[5], words[8]);
    (code == 0).then(|| Mapping {
        range: words[3]..words[4],
        is_plain: flags & (READABLE_AND_WRITABLE | SHARED) == READABLE_AND_WRITABLE && inode == 0,
    })
}

fn search(maps: File, address: u64) -> Option<Mapping> {
    let parse = |line: Vec<u8>| {
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split(' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let (rights, inode) = (fields.next()?, fields.nth(2)?);
        Some(Mapping {
            range: u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?,
            is_plain: rights.starts_with("rw") && rights.ends_with('p') && inode == "0",
        })
    };
    let lines = BufReader::new(maps).split(b'\n').map_while(Result::ok);
    let found = (lines.filter_map(parse)).find(|mapping| address < mapping.range.end);
    found.filter(|mapping| mapping.range.start <= address)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_tell_the_stack_from_a_file_and_from_nothing() {
        let maps = || File::open("/proc/thread-self/maps").unwrap();
        let local = 0_u8;
        let (stack, code) = (
            &raw const local as u64,
            around as fn(_) -> _ as usize as u64,
        );
        for (address, is_plain) in [(stack, Some(true)), (code, Some(false)), (4096, None)] {
            for found in [around(address), search(maps(), address)] {
                assert!(
                    found
                        .as_ref()
                        .is_none_or(|one| one.range.contains(&address))
                );
                assert_eq!(found.map(|one| one.is_plain), is_plain);
            }
        }
    }
}
