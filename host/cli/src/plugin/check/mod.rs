//! `memlane plugin check`: holds a plugin file to the ABI's contract, through its raw tables.

mod case;
mod cases;
pub mod child;
mod device;
mod events;
mod lane;
pub mod loaded;
mod partner;
mod report;
mod runner;
mod tag_events;

use std::os::fd::AsRawFd;
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use memlane_plugin_api::loader::{Manifest, SettingType, read_note};

use self::child::{Answer, Order, SURVEY};
use self::report::Report;

#[derive(clap::Args)]
pub struct Args {
    /// The plugin's file, libmemlane_NAME.so.
    file: PathBuf,
    /// Print one JSON object instead of a line for each case.
    #[arg(long)]
    json: bool,
    /// Run only the cases whose names start with this, such as `transport/` or `copier/rows`.
    #[arg(long, value_name = "PREFIX")]
    case: Option<String>,
    /// The plugin whose memory a copier is checked on [default: those beside FILE].
    #[arg(long, value_name = "FILE")]
    memory: Option<PathBuf>,
    /// How long to wait for anything that must happen.
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=3600))]
    timeout: u64,
}

/// Whether no case failed.
pub fn run(args: Args) -> Result<bool> {
    let file = path::absolute(&args.file)?;
    let prefix = args.case.as_deref().unwrap_or_default();
    let known =
        SURVEY.starts_with(prefix) || cases::all().any(|case| case.name.starts_with(prefix));
    ensure!(
        known,
        crate::Usage(format!("no case's name starts with {prefix:?}"))
    );
    let mut report = Report::new(&file, args.json);

    let rule = "a plugin is a file libmemlane_NAME.so with a valid manifest";
    match read_manifest(&file) {
        Ok(manifest) => report.name(&manifest.name),
        Err(detail) => {
            report.add(
                "plugin/manifest",
                "",
                rule,
                Answer::Broken { rule: None, detail },
            )?;
            return report.finish();
        }
    }
    report.add("plugin/manifest", "", rule, Answer::Passed)?;

    let memory_plugins = match args.memory {
        Some(memory) => vec![path::absolute(memory)?],
        None => memory_plugins_beside(&file),
    };
    let order = Order {
        settings: settings(&file)?,
        memory_plugins: memory_plugins.into_iter().map(Into::into).collect(),
        file: file.into(),
        patience: Duration::from_secs(args.timeout),
        case: SURVEY.into(),
        device: 0,
        first: true,
    };
    let run = |order: &Order, paired| runner::run(order, paired).context("cannot run a case");
    let (answer, plan) = match run(&order, false)? {
        Answer::Surveyed(plan) => (Answer::Passed, plan),
        answer => (answer, Vec::new()),
    };
    report.add(
        SURVEY,
        "",
        "a plugin loads and opens, with whole tables of the right layout",
        answer,
    )?;
    for planned in plan
        .into_iter()
        .filter(|planned| planned.case.starts_with(prefix))
    {
        let case = cases::all()
            .find(|case| case.name == planned.case)
            .context("an unknown case")?;
        let (device, device_name) = planned.device.unwrap_or_default();
        let answer = run(
            &Order {
                case: planned.case,
                device,
                ..order.clone()
            },
            case.paired,
        )?;
        report.add(case.name, &device_name, case.rule, answer)?;
    }
    report.finish()
}

fn read_manifest(file: &Path) -> Result<Manifest, String> {
    let manifest = Manifest::parse(&read_note(file)?)?;
    let name = format!("libmemlane_{}.so", manifest.name);
    if !file.ends_with(&name) {
        return Err(format!("hosts find this plugin only under the name {name}"));
    }
    Ok(manifest)
}

fn memory_plugins_beside(file: &Path) -> Vec<PathBuf> {
    let entries = file
        .parent()
        .into_iter()
        .flat_map(std::fs::read_dir)
        .flatten();
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "so"));
    paths.retain(|path| path != file && read_manifest(path).is_ok_and(|found| found.has_memory));
    paths.sort();
    paths
}

/// The normalised settings that an application would give the plugin. No plugin is loaded for it.
fn settings(file: &Path) -> Result<Vec<(String, String)>> {
    let mut config = memlane::Config::new();
    // The setting cannot hold a folder whose name has a colon, or is not UTF-8.
    let folder = std::fs::File::open(file.parent().unwrap_or(file))?;
    config
        .set(
            "plugin_path",
            &format!("/proc/self/fd/{}", folder.as_raw_fd()),
        )
        .set("plugins", "^all")
        .set("transports", "all");
    let settings = memlane::Context::with_config(&config)?.settings();
    let normal = |info: memlane::SettingInfo| {
        let value = SettingType::parse(&info.kind)?
            .normalise(&info.value)
            .ok()?;
        Some((info.name, value))
    };
    Ok(settings.into_iter().filter_map(normal).collect())
}
