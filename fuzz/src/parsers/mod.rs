//! One module for each kind of input. Its `run` panics at a fault, and otherwise returns whether
//! the input was accepted. Its `seeds` are inputs that are. The first byte chooses among the
//! parsers of that kind.

pub mod addresses;
pub mod fabrics;
pub mod frames;
pub mod handshake;
pub mod keys;
pub mod manifests;
pub mod reports;
pub mod ring;
pub mod settings;

/// A message must be one line that cannot steer a terminal.
#[track_caller]
pub(crate) fn is_plain(message: &str) {
    let is_plain = !message.is_empty() && !message.contains(char::is_control);
    assert!(is_plain, "{message:?}");
}

/// The bytes of an address or key between its head and its checksum.
fn body(blob: &[u8]) -> &[u8] {
    &blob[9..blob.len() - 4]
}

/// `blob` with another body, and the length and checksum of that.
fn resealed(blob: &[u8], body: &[u8]) -> Vec<u8> {
    let mut bytes = [&blob[..5], &(body.len() as u32).to_le_bytes(), body].concat();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}
