//! A process on this node, named so that a later one with the same number is not taken for it.

use std::io::ErrorKind;

/// Linux has no larger process numbers.
const NUMBER_BITS: u32 = 22;

/// Its number and the time of its start, both as `/proc` gives them, in one word that is not zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process(pub u64);

impl Process {
    /// `None` without `/proc`.
    pub fn own() -> Option<Self> {
        Some(parse(&std::fs::read("/proc/self/stat").ok()?)?.0)
    }

    /// Whether it can still run, even if it is stopped now. `None` if that cannot be learnt now.
    pub fn is_alive(self) -> Option<bool> {
        let number = self.0 & ((1 << NUMBER_BITS) - 1);
        match std::fs::read(format!("/proc/{number}/stat")) {
            Ok(stat) => parse(&stat).map(|(found, has_ended)| found == self && !has_ended),
            Err(error) if error.kind() == ErrorKind::NotFound => Some(false),
            Err(error) => (error.raw_os_error() == Some(libc::ESRCH)).then_some(false),
        }
    }
}

/// The process that a `stat` file describes, and whether all its threads have ended.
fn parse(stat: &[u8]) -> Option<(Process, bool)> {
    // The second field is the program's name, which may hold any byte.
    let (number, rest) = (memchr::memchr(b' ', stat)?, memchr::memrchr(b')', stat)?);
    let number: u64 = str::from_utf8(&stat[..number]).ok()?.parse().ok()?;
    let mut fields = str::from_utf8(&stat[rest + 1..]).ok()?.split_whitespace();
    let (state, threads, start) = (fields.next()?, fields.nth(16)?, fields.nth(1)?);
    let start: u64 = start.parse().ok()?;
    // The state is that of the first thread, which others can outlive.
    let has_ended = matches!(state, "Z" | "X") && matches!(threads, "0" | "1");
    Some((Process(start << NUMBER_BITS | number), has_ended))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_with_the_same_number_and_another_start_is_another() {
        let own = Process::own().unwrap();
        assert_eq!(own.is_alive(), Some(true));
        assert_eq!(Process(own.0 + (1 << NUMBER_BITS)).is_alive(), Some(false));
    }

    #[test]
    fn a_zombie_has_ended_only_with_its_last_thread() {
        let stat = |state, threads| {
            let fields = "1 7 7 0 -1 4194560 90 0 0 0 0 0 0 0 20 0";
            parse(format!("7 (a) Z (b) {state} {fields} {threads} 0 55 0 0\n").as_bytes())
        };
        let process = Process(55 << NUMBER_BITS | 7);
        assert_eq!(stat("T", 1), Some((process, false)));
        assert_eq!(stat("Z", 2), Some((process, false)));
        assert_eq!(stat("Z", 1), Some((process, true)));
    }
}
