//! Without arguments it waits for a client and prints its port. Given that port, it sends a greeting.

use std::time::Duration;

use memlane::{Context, Filter};

const TAG: u64 = 7;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut worker = Context::new()?.worker()?;
    if let Some(port) = std::env::args().nth(1) {
        let port: u16 = port.parse()?;
        let server = worker.connect_to(("127.0.0.1", port), b"", Duration::from_secs(10))?;
        worker.send(server, TAG, b"Hello from Rust")?;
    } else {
        let listener = worker.listen("127.0.0.1:0", b"")?;
        println!(
            "Listening on port {}",
            worker.listener_address(listener)?.port()
        );
        let mut room = [0; 64];
        let message = worker.receive(Filter::tag(TAG), &mut room)?;
        println!("{}", String::from_utf8_lossy(&room[..message.length]));
    }
    Ok(())
}
