//! A plugin's manifest: its text, and the ELF file around it.

use memlane_plugin_api::loader::{Manifest, is_native_library, read_note};
use memlane_plugin_api::manifest::{NOTE_OWNER, NOTE_TYPE};

use crate::input::{Input, file};

const VALID: &str = "name=demo\nversion=1.2\nabi=1.0\nentry=start\nlane=one\ntable=memory\n\
    cpu=sse2\nlibrary=libdemo.so.1\ndevice=/dev/demo\nsetting=a bool on Help\n\
    setting=b size 1.5KiB Help\nsetting=c duration 3us Help\nsetting=d choice:x|y x Help\n\
    setting=e list a,b Help\nsetting=f integer -1 Help\nsetting=g size|auto auto Help\n\
    setting=h text - Help\n";

/// See [`parsers`](super).
pub fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    if input.byte().is_multiple_of(2) {
        return text(&String::from_utf8_lossy(input.0));
    }
    let (_file, path) = file(input.0);
    read_note(&path).is_ok_and(|note| {
        assert!(is_native_library(&path));
        text(&note)
    })
}

/// See [`parsers`](super).
pub fn seeds() -> Vec<Vec<u8>> {
    vec![[&[0], VALID.as_bytes()].concat(), [vec![1], elf()].concat()]
}

/// What is accepted has safe names, and defaults that the runtime can use.
fn text(text: &str) -> bool {
    let Ok(manifest) = Manifest::parse(text) else {
        return false;
    };
    let settings = manifest.settings.iter().map(|setting| &setting.name);
    for name in settings.chain(&manifest.lanes).chain([&manifest.name]) {
        let is_safe = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
        assert!((1..64).contains(&name.len()) && name.bytes().all(is_safe));
    }
    memlane::fuzzing::defaults(&manifest);
    true
}

/// A library that has only a header, one segment and the note.
fn elf() -> Vec<u8> {
    let text = &mut VALID.as_bytes().to_vec();
    text.resize((text.len() + 1).next_multiple_of(4), 0);
    let sizes = [8, text.len() as u32, NOTE_TYPE].map(u32::to_ne_bytes);
    let note = [&sizes.concat(), NOTE_OWNER.as_bytes(), &[0], text].concat();
    let machine = if cfg!(target_arch = "x86_64") {
        62
    } else {
        183
    };
    let size = note.len() as u64;
    [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec(),
        [3, machine, 1, 0].map(u16::to_ne_bytes).concat(),
        [0, 64, 0].map(u64::to_ne_bytes).concat(),
        [0, 0, 64, 56, 1, 64, 0, 0].map(u16::to_ne_bytes).concat(),
        [4, 120, 0, 0, size, size, 4].map(u64::to_ne_bytes).concat(),
        note,
    ]
    .concat()
}
