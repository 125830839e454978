//! `cargo xtask rdma-vm`: runs a command against the kernel's real RDMA stack, in a throwaway guest.
//!
//! The guest has no NIC, and sees the host's files read-only under a scratch layer. Veth
//! pairs join its soft-RoCE devices: `rxe0` with `rxe1`, and `rxe2` with `rxe3`.
//! `with-iwarp CMD` adds the soft-iWARP device `siw0` while CMD runs.

pub mod image;

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result, bail};
use xshell::Shell;

use crate::rigs;

/// The rig's name. Tests that need it are run inside the guest.
pub const RIG: &str = "rdma-vm";
pub const INIT: &str = include_str!("init.sh");
pub const BUILD_SIW: &str = include_str!("siw.sh");

/// With `norandmaps`, QEMU translates a program's code once and not for every process. Without
/// `tsc=reliable`, a busy host makes the kernel give up that clock and patch its own running code,
/// which can crash it under QEMU.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 oops=panic mitigations=off \
    cryptomgr.notests no_timer_check norandmaps tsc=reliable";

/// Copying a byte at a time is fast only on real processors.
const CPU: &str = "max,la57=off,erms=off,fsrm=off";
/// Every process would otherwise load the drivers of all NICs.
const PREAMBLE: &str = "PATH=$PATH:/usr/sbin; install /proc/1/root/job/with-iwarp /usr/bin; \
    find /etc/libibverbs.d -type f ! -name rxe.driver ! -name siw.driver -delete";

/// Leaves a file in the job's folder, which only the first process's root has.
const MARK_START: &str = ": > /proc/1/root/job/started";
/// The emulated kernel sometimes panics while it boots.
const BOOTS: u32 = 3;

#[derive(clap::Args)]
pub struct Args {
    /// Seconds after which the guest is stopped, boot included.
    #[arg(long, default_value_t = 600)]
    timeout: u32,
    /// Runs as the guest's root, in the current folder, with PATH, HOME and the MEMLANE_ and RUST_
    /// variables. Its exit code becomes this command's.
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    let words: Vec<_> = args.command.iter().map(|word| quote(word)).collect();
    let folder = quote(&env::current_dir()?.to_string_lossy());
    let script = format!("cd {folder} && exec {}", words.join(" "));
    std::process::exit(run_script(&script, args.timeout)?)
}

/// One word for the shell.
pub fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// Boots the guest, runs a shell script in it and returns the script's exit code.
pub fn run_script(script: &str, seconds: u32) -> Result<i32> {
    for _ in 0..BOOTS {
        if let Some(status) = boot(script, seconds)? {
            return Ok(status);
        }
        eprintln!("the guest died before the command had started");
    }
    bail!("the guest did not boot in {BOOTS} tries")
}

/// `None` if the guest died before the script had started.
fn boot(script: &str, seconds: u32) -> Result<Option<i32>> {
    let rig = rigs::set_up(RIG)?;
    let job = Shell::new()?.create_temp_dir()?;
    let job = job.path();
    let mut command = String::new();
    for (name, value) in env::vars_os() {
        let name = name.to_string_lossy();
        if ["PATH", "HOME", "TEST_FILTER"].contains(&&*name)
            || name.starts_with("MEMLANE_")
            || (name.starts_with("TEST_RIG_") && name != "TEST_RIG_CACHE")
            || name.starts_with("RUST_")
        {
            command += &format!("export {}\n", quote(&format!("{name}={}", value.display())));
        }
    }
    fs::write(
        job.join("command"),
        format!("{command}{PREAMBLE}\n{MARK_START}\n{script}\n"),
    )?;
    fs::write(job.join("with-iwarp"), include_str!("with-iwarp.sh"))?;
    let [stdout, stderr, console] = ["stdout", "stderr", "console"].map(|name| job.join(name));
    for file in [&stdout, &stderr, &console] {
        File::create(file)?;
    }

    let ended = AtomicBool::new(false);
    let output = thread::scope(|scope| {
        scope.spawn(|| follow(&stdout, io::stdout(), &ended));
        scope.spawn(|| follow(&stderr, io::stderr(), &ended));
        let output = qemu(&rig, job, seconds).output();
        // Pairs with the load in `follow`.
        ended.store(true, Ordering::Release);
        output
    });
    let output = output.context("cannot start QEMU")?;
    if let Ok(status) = fs::read_to_string(job.join("status")) {
        return Ok(Some(status.trim().parse()?));
    }
    let log = [output.stderr, fs::read(console)?].concat();
    eprint!(
        "{}",
        String::from_utf8_lossy(&log[log.len().saturating_sub(6000)..])
    );
    if output.status.code() == Some(124) {
        bail!("the guest did not finish within {seconds} s");
    }
    if !job.join("started").exists() {
        return Ok(None);
    }
    bail!("the guest stopped before the command finished")
}

/// Copies a growing file until its writer has ended.
fn follow(path: &Path, mut to: impl io::Write, ended: &AtomicBool) -> io::Result<()> {
    let mut file = File::open(path)?;
    loop {
        // Pairs with the store in `boot`.
        let last = ended.load(Ordering::Acquire);
        let mut bytes = Vec::new();
        io::Read::read_to_end(&mut file, &mut bytes)?;
        to.write_all(&bytes)?;
        to.flush()?;
        if last {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(100));
    }
}

fn qemu(rig: &Path, job: &Path, seconds: u32) -> Command {
    let option = |path: &Path| path.to_string_lossy().replace(',', ",,");
    let usr = rig.join("qemu/usr");
    let mut qemu = Command::new("timeout");
    qemu.args(["--foreground", "--kill-after=5", &seconds.to_string()])
        .arg(usr.join("bin/qemu-system-x86_64"))
        .env(
            "LD_LIBRARY_PATH",
            format!(
                "{0}/lib/x86_64-linux-gnu:{0}/../lib/x86_64-linux-gnu",
                usr.display()
            ),
        )
        .env("QEMU_MODULE_DIR", usr.join("lib/x86_64-linux-gnu/qemu"))
        .stdin(Stdio::null())
        .args([
            "-accel",
            "tcg,thread=multi",
            "-cpu",
            CPU,
            "-smp",
            "2",
            "-m",
            "4096",
        ])
        .args([
            "-nodefaults",
            "-no-user-config",
            "-no-reboot",
            "-nic",
            "none",
            "-display",
            "none",
        ])
        .args(["-device", "virtio-serial-pci", "-append"])
        .arg(KERNEL_ARGUMENTS)
        .args([
            "-serial",
            &format!("file:{}", job.join("console").display()),
        ]);
    for (flag, path) in [
        ("-L", usr.join("share/qemu")),
        ("-L", usr.join("share/seabios")),
        ("-kernel", rig.join("vmlinuz")),
        ("-initrd", rig.join("initrd")),
    ] {
        qemu.arg(flag).arg(path);
    }
    for (tag, folder, mode) in [
        ("host", Path::new("/"), ",readonly=on"),
        ("tools", &rig.join("tools"), ",readonly=on"),
        ("job", job, ""),
    ] {
        let folder = option(folder);
        qemu.arg("-virtfs");
        qemu.arg(format!(
            "local,mount_tag={tag},path={folder},security_model=none,multidevs=remap{mode}"
        ));
    }
    for name in ["stdout", "stderr"] {
        qemu.args([
            "-chardev",
            &format!("file,id={name},path={}", option(&job.join(name))),
        ]);
        qemu.args([
            "-device",
            &format!("virtserialport,chardev={name},name={name}"),
        ]);
    }
    qemu
}
