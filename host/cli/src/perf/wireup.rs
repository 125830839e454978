//! How the two sides find each other: over a TCP port, or as parent and child.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use anyhow::{Context as _, Result, anyhow};
use memlane::{Config, Context};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::control::Control;
use crate::Usage;
use crate::text::report;

const RDMA_DEVICES: &str = "/sys/class/infiniband";
/// Scripts start both sides at once, so a refused client tries again for this long.
const PATIENCE: Duration = Duration::from_secs(3);

/// Keeps this process on `cpus`, unless there are none.
pub fn pin(cpus: &[usize]) -> Result<()> {
    if cpus.is_empty() {
        return Ok(());
    }
    let mut set = CpuSet::new();
    (cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU)).for_each(|&cpu| set.set(cpu));
    sched_setaffinity(None, &set)
        .map_err(|_| anyhow!(Usage(format!("this process may not run on CPU {cpus:?}"))))
}

pub fn accept(address: Option<IpAddr>, port: u16) -> Result<Control> {
    let everywhere = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let listener = match address {
        Some(address) => TcpListener::bind((address, port)),
        None => TcpListener::bind(&everywhere.map(|ip: IpAddr| (ip, port).into())[..]),
    };
    let listener = listener.with_context(|| format!("cannot listen on port {port}"))?;
    let address = listener.local_addr()?;
    report(format_args!("Waiting for a client on {address}"));
    over_tcp(listener.accept()?.0)
}

pub fn connect(host: &str, port: u16) -> Result<Control> {
    let started = Instant::now();
    loop {
        match TcpStream::connect((host, port)) {
            Err(error)
                if error.kind() == io::ErrorKind::ConnectionRefused
                    && started.elapsed() < PATIENCE =>
            {
                thread::sleep(Duration::from_millis(20));
            }
            stream => {
                let advice = || format!("no `memlane perf` answers on {host}, port {port}");
                return over_tcp(stream.with_context(advice)?);
            }
        }
    }
}

fn over_tcp(stream: TcpStream) -> Result<Control> {
    use rustix::net::sockopt;
    stream.set_nodelay(true)?;
    // A host that vanishes between two rounds must not be waited for for ever.
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, Duration::from_secs(10))?;
    sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(2))?;
    Ok(Control::new(stream))
}

/// The server of `--pair`. It ends when this is dropped, or when this process does.
pub struct Partner(Child);

impl Partner {
    pub fn start(cpu: Option<usize>) -> Result<(Self, Control)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = crate::child::command()?;
        command
            .args(["perf", "--partner"])
            .args(cpu.map(|cpu| format!("-c{cpu}")));
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        // SAFETY: it makes one system call, and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let child = command.spawn().context("cannot start the second process")?;
        Ok((Self(child), Control::new(ours)))
    }

    /// The partner's own end of the socket.
    pub fn inherited() -> Result<Control> {
        Ok(Control::new(io::stdin().as_fd().try_clone_to_owned()?))
    }

    pub fn finish(mut self) -> Result<()> {
        let status = self.0.wait()?;
        anyhow::ensure!(status.success(), "the second process ended with {status}");
        Ok(())
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A context whose TCP stays on loopback, unless the user has chosen the network devices.
pub fn local_context() -> Result<Context> {
    let mut config = Config::new();
    if !has_chosen_devices()? {
        // RDMA ports have no loopback of their own, and stay.
        let mut devices = String::from("lo");
        let names = |folder: String| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            entries.map(|entry| entry.file_name().display().to_string())
        };
        for device in names(RDMA_DEVICES.into()) {
            let ports = names(format!("{RDMA_DEVICES}/{device}/ports"));
            devices.extend(ports.map(|port| format!(",{device}:{port}")));
        }
        config.set("net_devices", &devices);
    }
    Ok(Context::with_config(&config)?)
}

fn has_chosen_devices() -> Result<bool> {
    let is_set = |variable| env::var_os(variable).is_some_and(|value| !value.is_empty());
    if !is_set("MEMLANE_CONFIG") {
        return Ok(is_set("MEMLANE_NET_DEVICES"));
    }
    let quiet = Context::with_config(Config::new().set("stats", "no").set("log", "off"))?;
    let mut settings = quiet.settings().into_iter();
    Ok(settings.any(|setting| setting.name == "net_devices" && !setting.value.is_empty()))
}
