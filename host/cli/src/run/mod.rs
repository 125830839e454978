//! `memlane run`: sets the variables that put a command on Memlane, and then becomes that command. So
//! its signals and its exit code are the command's own.

pub mod detect;

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};

use crate::text::{printable, report};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Via {
    /// Memlane's libucp.so.0, in the place of UCX's.
    Ucp,
    /// Memlane's libfabric provider.
    Libfabric,
}

#[derive(clap::Args)]
pub struct Args {
    /// Without it: ucp, unless the MPI has only libfabric.
    #[arg(long)]
    via: Option<Via>,
    /// The command and its arguments, such as `mpirun -n 4 ./program`.
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// What makes MPIs take their UCX layer. A value that the user has set stays.
const FOR_UCP: [(&str, &str); 5] = [
    // Open MPI otherwise wants a ConnectX NIC.
    ("OMPI_MCA_opal_common_ucx_tls", "any"),
    ("OMPI_MCA_opal_common_ucx_devices", "any"),
    // Debian's files exclude the layer. Naming it would stop an Open MPI that lacks it.
    ("OMPI_MCA_pml", "^cm"),
    ("OMPI_MCA_osc", "^pt2pt"),
    ("MPIR_CVAR_CH4_NETMOD", "ucx"),
];

/// The starts of the names of the variables that ranks on other nodes need too.
const FORWARDED: [&str; 4] = ["LD_PRELOAD", "FI_PROVIDER", "MEMLANE_", "UCX_"];

#[derive(Default)]
struct Changes(BTreeMap<&'static str, OsString>);

impl Changes {
    /// Adds to the end of a list, whose usual value is `start`.
    fn append(&mut self, name: &'static str, start: &str, separator: &str, items: &OsStr) {
        let mut list = env::var_os(name).unwrap_or(start.into());
        list.push(if list.is_empty() { "" } else { separator });
        list.push(items);
        self.0.insert(name, list);
    }

    /// The user's own entries stay first, as a sanitiser's must.
    fn preload(&mut self) -> Result<()> {
        let library = crate::env::installed("lib/memlane/ucp/libucp.so.0")?;
        ensure!(
            !(library.as_os_str().as_bytes().iter()).any(|byte| b" :$".contains(byte)),
            "{} has a space, a colon or a dollar sign, so it cannot go in LD_PRELOAD; move the installation",
            library.display()
        );
        self.append("LD_PRELOAD", "", ":", library.as_os_str());
        Ok(())
    }

    /// `mpiexec` and `srun` pass every variable on, but Open MPI's `mpirun` only its own.
    fn forward(&mut self) {
        let patterns = FORWARDED.map(|start| format!("{start}*")).join(",");
        self.append(
            "PMIX_MCA_pmdl_ompi_include_envars",
            "OMPI_*,OPAL_*",
            ",",
            patterns.as_ref(),
        );
        // Open MPI 4 takes a list of names. It refuses the documented one beside `-x`.
        let mut all = BTreeMap::from_iter(env::vars_os());
        all.extend(
            self.0
                .iter()
                .map(|(name, value)| (name.into(), value.clone())),
        );
        all.retain(|name, _| {
            FORWARDED
                .iter()
                .any(|it| name.as_bytes().starts_with(it.as_bytes()))
        });
        let items = all.into_iter().map(|(name, value)| {
            // It would take such a value for an assignment of its own.
            match value.as_bytes().contains(&b'=') {
                true => [name, value].join(OsStr::new("=")),
                false => name,
            }
        });
        let list = match env::var_os("OMPI_MCA_mca_base_env_list") {
            Some(_) => "OMPI_MCA_mca_base_env_list",
            None => "OMPI_MCA_mca_base_env_list_internal",
        };
        self.append(list, "", ";", &Vec::from_iter(items).join(OsStr::new(";")));
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut changes = Changes::default();
    if args.via != Some(Via::Libfabric) {
        changes.preload()?;
    }
    match args.via.unwrap_or_else(|| detect::way(&args.command)) {
        Via::Ucp => {
            let unset = FOR_UCP
                .into_iter()
                .filter(|row| env::var_os(row.0).is_none());
            changes
                .0
                .extend(unset.map(|(name, value)| (name, value.into())));
        }
        Via::Libfabric => changes.0.extend(crate::env::variables(None)?),
    }
    changes.forward();
    let (program, arguments) = (&args.command[0], &args.command[1..]);
    let error = Command::new(program).args(arguments).envs(changes.0).exec();
    let program = printable(&program.to_string_lossy());
    report(format_args!("memlane: cannot run {program}: {error}"));
    // As a shell does.
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound {
        127
    } else {
        126
    }))
}
