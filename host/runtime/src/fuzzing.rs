//! The fuzz targets' way in to the private parsers. Each function panics at a fault, and otherwise
//! tells whether its input was accepted.

use std::ffi::OsString;

use memlane_plugin_api::loader::Manifest;

use crate::config::{Settings, Sources};
use crate::inspect::Report;
use crate::wire::frame::{Class, Frame, MessageFrame, SelfContained};
use crate::wire::key::{PackedKey, RemoteBuffer, Share};
use crate::wire::password::{self, Greeter};
use crate::{Config, Error, Result};

const PASSWORD: &[u8] = b"sesame";

/// One frame. `inspect` gets the error that it carries, if any.
pub fn frame(bytes: &[u8], inspect: impl FnOnce(Error)) -> bool {
    let (message, other) = (MessageFrame::parse(bytes), Frame::parse(bytes));
    assert!(message.is_none() || other.is_none());
    for class in [Class::Tagged, Class::Active, Class::Put, Class::Reply] {
        if let Some(small) = SelfContained::parse(bytes, class).map(|small| small.frame()) {
            let full = message.as_ref().unwrap();
            assert_eq!(small.envelope, full.envelope);
            assert_eq!((small.header, small.body), (full.header, full.body));
        }
    }
    if let Some(message) = &message {
        let prefix = message.envelope.prefix(message.header.len());
        let prefix = &prefix.as_flattened()[..message.envelope.prefix_length()];
        assert_eq!([prefix, message.header, message.body].concat(), bytes);
        rts(message.body);
        if let Some((length, start)) = message.first_fragment() {
            assert!((start.len() as u64) < length);
        }
        if let Some(fault) = message.fault() {
            inspect(fault.into());
        }
    }
    message.is_some() || other.is_some()
}

/// A packed remote key.
pub fn packed_key(bytes: &[u8]) -> Result<()> {
    let packed = PackedKey::best_for([0; 16], bytes)?.to_bytes();
    assert_eq!(
        PackedKey::best_for([0; 16], &packed).unwrap().to_bytes(),
        packed
    );
    Ok(())
}

/// The body of a rendezvous's RTS.
pub fn rts(bytes: &[u8]) -> bool {
    let length = RemoteBuffer::decode(bytes).map(|rts| rts.length);
    assert_eq!(RemoteBuffer::length_of(bytes), length);
    RemoteBuffer::decode(bytes).is_some_and(|rts| {
        assert!(rts.address.checked_add(rts.length).is_some());
        let [mut once, mut twice] = [Vec::new(), Vec::new()];
        rts.encode(&mut once);
        RemoteBuffer::decode(&once).unwrap().encode(&mut twice);
        assert_eq!(once, twice);
        true
    })
}

/// Inputs for [`packed_key`] and [`rts`]: a valid key, with every optional part added.
pub fn key_seeds(valid: &[u8]) -> [Vec<u8>; 2] {
    let mut key = PackedKey::best_for([0; 16], valid).unwrap();
    key.buffer.keys.push(2, &[7; 40]);
    key.buffer.share = Some(Box::new(Share {
        lane: "shm".into(),
        identity: 1,
        base: 4096,
        length: 8192,
        is_joined: false,
        handle: vec![7; 32],
    }));
    let mut rts = Vec::new();
    key.buffer.encode(&mut rts);
    [key.to_bytes(), rts]
}

/// A client's first record to a listener. The listener's key is new, so no input is its proof.
pub fn greeting(bytes: &[u8]) -> bool {
    let answer = password::challenge(PASSWORD, bytes);
    (answer.map(|(key, _)| assert!(!key.is_proved_by(bytes)))).is_some()
}

/// The listener's answer. The client's key is new, so no input is a verdict under it.
pub fn challenge(bytes: &[u8]) -> bool {
    let key = Greeter::new(PASSWORD).0.accept(bytes);
    let verdict = [&[password::tag::ADDRESS], bytes, bytes].concat();
    (key.map(|key| assert_eq!(key.granted(&verdict), None))).is_some()
}

/// Inputs for [`greeting`] and [`challenge`].
pub fn listener_seeds() -> [Vec<u8>; 2] {
    let (_, greeting) = Greeter::new(PASSWORD);
    let (_, challenge) = password::challenge(PASSWORD, &greeting).unwrap();
    [greeting.to_vec(), challenge.to_vec()]
}

/// An environment of one variable, with one plugin. Reading a setting that was accepted cannot fail.
pub fn variable(variable: (OsString, OsString), plugin: &Manifest, suggest: bool) -> Result<()> {
    let sources = Sources::with_environment(&Config::new(), [variable].into_iter())?;
    let mut settings = Settings::resolve(&sources)?;
    settings.add_plugin(plugin, &sources)?;
    if suggest {
        settings.unknown_names(&sources)?;
    }
    for setting in settings.list() {
        let name = &setting.name;
        match &*setting.kind {
            "bool" => _ = settings.flag(name),
            "integer" => assert!(settings.integer(name) >= 0),
            "size" => _ = settings.size(name),
            "size|auto" => _ = settings.optional_size(name),
            "duration" => _ = settings.duration(name),
            _ => _ = settings.selection(name),
        }
    }
    Ok(())
}

/// A plugin whose manifest was accepted gets the defaults that it declares.
pub fn defaults(manifest: &Manifest) {
    let mut settings = Settings::resolve(&Sources::default()).unwrap();
    settings.add_plugin(manifest, &Sources::default()).unwrap();
    for setting in &manifest.settings {
        let value = settings.for_plugin(&manifest.name, &setting.name).unwrap();
        let default = setting.kind.normalise(&setting.default).unwrap();
        assert_eq!(value.to_str().unwrap(), default);
    }
}

/// An input for [`Report::from_bytes`].
pub fn report_seed() -> Vec<u8> {
    let report = Report {
        serial: 1,
        doorbell: (3, 4),
        process: Default::default(),
        job: Some(5),
        worker: "worker".into(),
        context: 0,
        lanes: vec!["shm".into()],
        counters: [("lane.shm.bytes".into(), 8)].into(),
        notes: vec!["note".into()],
        state: Default::default(),
    };
    crate::wire::sealed::seal(crate::inspect::MAGIC, &report)
}
