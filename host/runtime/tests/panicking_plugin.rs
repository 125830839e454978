//! A Rust plugin that panics after loading fails its own lane's requests, and nothing else.

use std::cell::Cell;
use std::io::IoSlice;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memlane::{Config, Context, Endpoint, ErrorKind, Filter, Request, Worker};
use memlane_plugin_api::{
    Connection, Cookie, Events, Outcome, Result, Token, Transport, TransportInfo, export_plugin,
};

#[allow(dead_code)]
#[path = "../../cli/src/plugin/templates/rust/lib.rs"]
mod template;

thread_local! {
    /// The call that panics next.
    static DOOMED: Cell<&'static str> = const { Cell::new("") };
}

fn enter(call: &str) {
    assert!(DOOMED.get() != call, "a bug in {}", DOOMED.take());
}

/// The template's transport, with a bug.
struct Fragile(template::Sockets);

impl Transport for Fragile {
    type Plugin = template::Settings;

    fn open(plugin: &Arc<Self::Plugin>, index: u32) -> Result<Option<Self>> {
        Ok(template::Sockets::open(plugin, index)?.map(Self))
    }

    fn info(&self) -> TransportInfo {
        self.0.info()
    }

    fn address(&self) -> Vec<u8> {
        self.0.address()
    }

    fn reach(&mut self, address: &[u8]) -> Result<()> {
        self.0.reach(address)
    }

    fn connect(&mut self, address: &[u8], cookie: Cookie) -> Result<Connection> {
        self.0.connect(address, cookie)
    }

    fn disconnect(&mut self, connection: Connection) {
        self.0.disconnect(connection);
    }

    fn send(
        &mut self,
        to: Connection,
        pieces: &[IoSlice],
        defer: bool,
        token: Token,
    ) -> Result<Outcome> {
        enter("send");
        self.0.send(to, pieces, defer, token)
    }

    fn progress(&mut self, housekeeping: bool, events: &mut Events<'_>) -> Result<u32> {
        enter("progress");
        self.0.progress(housekeeping, events)
    }
}

export_plugin! {
    name: "fragile",
    manifest: ["lane=skeleton", "setting=bandwidth size 2GiB As in the template"],
    plugin: template::Settings,
    transport: Fragile,
}

fn worker(transports: &str) -> Worker {
    let mut config = Config::new();
    config.link(LINKED).link(memlane_tcp::LINKED);
    config
        .set("transports", transports)
        .set("net_devices", "lo");
    Context::with_config(&config).unwrap().worker().unwrap()
}

/// Makes progress on all the workers until the first one's request has ended.
fn await_end(workers: &mut [&mut Worker], request: Request) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while workers[0].is_pending(request) {
        assert!(Instant::now() < deadline, "the request hangs");
        workers.iter_mut().for_each(|worker| _ = worker.progress());
    }
}

fn deliver(from: &mut Worker, endpoint: Endpoint, to: &mut Worker) {
    let receive = to.start_receive(Filter::tag(1), vec![0_u8; 5]);
    let send = from.start_send(endpoint, 1, b"hello".to_vec(), Default::default());
    await_end(&mut [to, from], receive.request());
    await_end(&mut [from, to], send.request());
    from.finish(send).0.unwrap();
    assert_eq!(to.finish(receive).1, b"hello");
}

#[test]
fn a_panic_fails_the_requests_of_its_own_lane_and_other_lanes_go_on() {
    for call in ["send", "progress"] {
        let (mut main, mut near, mut far) =
            (worker("fragile,tcp"), worker("fragile"), worker("tcp"));
        let (to_near, to_far) = (
            main.connect(near.address()).unwrap(),
            main.connect(far.address()).unwrap(),
        );
        deliver(&mut main, to_near, &mut near);
        deliver(&mut main, to_far, &mut far);
        let from_near = main.start_receive(Filter::tag(2).source(to_near), vec![0_u8; 5]);
        let from_far = main.start_receive(Filter::tag(2).source(to_far), vec![0_u8; 5]);

        DOOMED.set(call);
        let send = main.start_send(to_near, 3, vec![0_u8; 4 << 20], Default::default());
        await_end(&mut [&mut main], send.request());
        await_end(&mut [&mut main], from_near.request());
        for result in [main.finish(send).0, main.finish(from_near).0] {
            let error = result.unwrap_err();
            assert!(
                error.message().contains(&format!("a bug in {call}")),
                "{error}"
            );
            assert!(
                matches!(error.kind(), ErrorKind::Plugin | ErrorKind::PeerFailed),
                "{error:?}"
            );
        }

        assert!(main.is_pending(from_far.request()));
        deliver(&mut main, to_far, &mut far);
        // The peer on the lost lane must not wait for ever either.
        let to_main = near.connect(main.address()).unwrap();
        let orphan = near.start_receive(Filter::tag(9).source(to_main), vec![0_u8; 5]);
        await_end(&mut [&mut near, &mut main], orphan.request());
        assert!(near.finish(orphan).0.is_err());
    }
}
