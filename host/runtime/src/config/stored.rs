//! The files in `tests/stored` were written for a release, and mean the same in every later one.

use std::fs;
use std::path::{Path, PathBuf};

use memlane_plugin_api::loader::Manifest;

use super::sources::FILE_VARIABLE;
use super::{Config, SettingSource, Settings, Sources};
use crate::discovery::linked::every_first_party;

/// The file of this name from each release that has one.
fn files(name: &str) -> Vec<PathBuf> {
    let releases = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored"));
    (releases
        .unwrap()
        .map(|release| release.unwrap().path().join(name)))
    .filter(|file| file.exists())
    .collect()
}

fn open(file: &Path) -> Settings {
    let variables = [(FILE_VARIABLE.into(), file.into())];
    let sources = Sources::with_environment(&Config::new(), variables.into_iter()).unwrap();
    let mut settings = Settings::resolve(&sources).unwrap();
    for plugin in every_first_party() {
        let manifest = Manifest::parse(plugin.manifest()).unwrap();
        settings.add_plugin(&manifest, &sources).unwrap();
    }
    assert_eq!(settings.unknown_names(&sources).unwrap(), [""; 0]);
    settings
}

#[test]
fn each_stored_setting_means_what_it_meant() {
    for file in files("settings.toml") {
        let (settings, text) = (open(&file), fs::read_to_string(&file).unwrap());
        let (mut table, mut checked) = (String::new(), 0);
        for line in text.lines() {
            if let Some(name) = line.strip_prefix('[') {
                table = name.replace(']', ".");
            } else if let Some((line, meaning)) = line.split_once("# means ") {
                let name = line.split(' ').next().unwrap();
                assert_eq!(settings.text(&format!("{table}{name}")), meaning, "{name}");
                checked += 1;
            }
        }
        let list = settings.list();
        let set = list.iter().filter(|it| it.source != SettingSource::Default);
        assert_eq!(checked, set.count(), "a line lacks its `# means`");
    }
}

#[test]
fn every_setting_is_in_the_stored_file_of_some_release() {
    let lists: Vec<_> = (files("settings.toml").iter())
        .map(|file| open(file).list())
        .collect();
    for (index, setting) in lists[0].iter().enumerate() {
        assert!(
            (lists.iter()).any(|list| list[index].source != SettingSource::Default),
            "add {} to tests/stored/NEXT_RELEASE/settings.toml",
            setting.name
        );
    }
}

#[test]
fn a_file_that_names_the_removed_swap_method_still_loads() {
    assert_eq!(open(&files("swap.toml")[0]).text("shm.method"), "swap");
}

#[test]
fn the_tuning_of_the_first_release_gives_its_costs() {
    let files = files("tuning.toml");
    assert!(files.iter().all(|file| !open(file).costs().is_empty()));
    let first = files.iter().find(|file| file.ends_with("1.0/tuning.toml"));
    let settings = open(first.unwrap());
    let costs = settings.costs().iter();
    let costs = costs.map(|it| (&*it.lane, it.latency_ns, it.bandwidth, it.eager_limit));
    let shm = ("shm", Some(6562), Some(2_431_317_434), Some(28632));
    let tcp = ("tcp", Some(77989), Some(772_558_034), Some(65504));
    assert_eq!(costs.collect::<Vec<_>>(), [shm, tcp]);
}
