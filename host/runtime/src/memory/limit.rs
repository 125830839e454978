//! How much memory this process may use.

use std::path::Path;
use std::sync::OnceLock;
use std::{fmt, fs};

use rustix::process::{Resource, getrlimit};

/// The lowest of the process's limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MemoryLimit {
    pub bytes: u64,
    name: &'static str,
}

impl MemoryLimit {
    /// The resource limits are read at each call, and the control group's only at the first.
    pub fn now() -> Self {
        static GROUP: OnceLock<Option<u64>> = OnceLock::new();
        let group = GROUP.get_or_init(|| {
            let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
            group_limit(Path::new("/sys/fs/cgroup"), &groups)
        });
        let machine = rustix::system::sysinfo();
        let machine = Self {
            bytes: (machine.totalram as u64).saturating_mul(machine.mem_unit.into()),
            name: "the machine's memory",
        };
        let limits = [
            (getrlimit(Resource::As).current, "RLIMIT_AS"),
            (getrlimit(Resource::Data).current, "RLIMIT_DATA"),
            (*group, "the control group's memory limit"),
        ];
        let set = limits.into_iter().filter_map(|(bytes, name)| {
            Some(Self {
                bytes: bytes?,
                name,
            })
        });
        set.fold(machine, Self::min)
    }
}

impl fmt::Display for MemoryLimit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}, {} bytes", self.name, self.bytes)
    }
}

/// The lowest limit of the process's groups and those above them, in either version of the hierarchy.
fn group_limit(root: &Path, groups: &str) -> Option<u64> {
    let of_line = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (folder, file) = match controllers {
            "" => ("", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let limit = |group: &Path| {
            let text = fs::read_to_string(root.join(folder).join(group).join(file));
            text.ok()?.trim().parse::<u64>().ok()
        };
        Path::new(group).ancestors().filter_map(limit).min()
    };
    groups.lines().filter_map(of_line).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_the_process_counts_in_both_versions() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/memory.max", "2000\n"),
            ("job/step/memory.max", "max\n"),
            ("other/memory.max", "5\n"),
            ("memory/memory.limit_in_bytes", "3000\n"),
        ] {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        let limit = |groups| group_limit(root.path(), groups);
        assert_eq!(limit("0::/job/step\n"), Some(2000));
        assert_eq!(limit("5:cpu:/other\n4:memory:/docker/a\n"), Some(3000));
        assert_eq!(limit("0::/\n"), None);
    }
}
