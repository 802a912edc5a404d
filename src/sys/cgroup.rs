//! The limits of the process's control groups, in versions 1 and 2. A parent's limit binds its children.

use super::thread::uncancellable;
use std::path::{Path, PathBuf};

/// `root` is `/`, except in tests.
pub fn memory_limit(root: &Path) -> Option<usize> {
    least(root, "memory", |group| {
        // Version 1 also reports the limits of parents that a container cannot see.
        let inherited = || {
            let statistics = read(&group.join("memory.stat"))?;
            statistics.lines().find_map(|line| line.strip_prefix("hierarchical_memory_limit ")?.parse().ok())
        };
        let own = ["memory.max", "memory.limit_in_bytes"].map(|name| number(&group.join(name)));
        own.into_iter().chain([inherited()]).flatten().min()
    })
}

/// How many cores the CPU quota keeps busy, and at least one.
pub fn core_limit(root: &Path) -> Option<usize> {
    least(root, "cpu", |group| {
        let (quota, period): (usize, usize) = match read(&group.join("cpu.max")) {
            Some(text) => {
                let (quota, period) = text.trim().split_once(' ')?;
                (quota.parse().ok()?, period.parse().ok()?)
            }
            None => (number(&group.join("cpu.cfs_quota_us"))?, number(&group.join("cpu.cfs_period_us"))?),
        };
        Some(quota.checked_div(period)?.max(1))
    })
}

fn read(path: &Path) -> Option<String> {
    uncancellable(|| std::fs::read(path)).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// None also for "max" and "-1", which mean that there is no limit.
fn number(path: &Path) -> Option<usize> {
    read(path)?.trim().parse().ok()
}

/// The least limit of the process's group and of its parents, in every mount of the controller.
fn least(root: &Path, controller: &str, limit_of: impl Fn(&Path) -> Option<usize>) -> Option<usize> {
    let memberships = read(&root.join("proc/self/cgroup"))?;
    let mounts = read(&root.join("proc/self/mountinfo"))?;
    let limit_in = |mount: Mount| {
        let group = mount.own_group(&memberships, controller)?;
        let top = root.join(mount.point.strip_prefix("/").ok()?);
        group.ancestors().filter_map(|group| limit_of(&top.join(group))).min()
    };
    mounts.lines().filter_map(|line| Mount::of(line, controller)).filter_map(limit_in).min()
}

fn lists(names: &str, controller: &str) -> bool {
    names.split(',').any(|name| name == controller)
}

struct Mount {
    is_version_2: bool,
    /// The group that appears at `point`. In a container it may be the container's own.
    top_group: PathBuf,
    point: PathBuf,
}

impl Mount {
    /// From a line of `mountinfo`, if that mount may have the controller.
    fn of(line: &str, controller: &str) -> Option<Self> {
        let (place, system) = line.split_once(" - ")?;
        let [kind, _source, options] = system.split(' ').collect::<Vec<_>>()[..] else { return None };
        let path = |field| {
            let escaped = place.split(' ').nth(field)?;
            Some(PathBuf::from(escaped.replace("\\040", " ").replace("\\134", "\\")))
        };
        let is_version_2 = kind == "cgroup2";
        let mount = Self { is_version_2, top_group: path(3)?, point: path(4)? };
        (is_version_2 || (kind == "cgroup" && lists(options, controller))).then_some(mount)
    }

    /// The process's group, relative to the mount point. None if it lies outside the mount.
    fn own_group<'a>(&self, memberships: &'a str, controller: &str) -> Option<&'a Path> {
        let group = memberships.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            let is_ours =
                if self.is_version_2 { controllers.is_empty() } else { lists(controllers, controller) };
            is_ours.then_some(Path::new(group))
        })?;
        group.strip_prefix(&self.top_group).ok().filter(|group| !group.starts_with(".."))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_2: &str =
        "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";
    const VERSION_1: &str = "25 1 8:1 / / rw - ext4 /dev/sda1 rw\n\
        37 36 0:33 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
        40 36 0:36 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
        46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";

    /// The limits of memory and cores on a machine that has these files below `/sys/fs/cgroup`.
    fn limits(mounts: &str, memberships: &str, files: &[(&str, &str)]) -> (Option<usize>, Option<usize>) {
        let root = std::env::temp_dir().join(format!("coaster-cgroup-{}", crate::sys::thread::id()));
        let write = |path: PathBuf, text: &str| {
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        };
        write(root.join("proc/self/mountinfo"), mounts);
        write(root.join("proc/self/cgroup"), memberships);
        files.iter().for_each(|(name, text)| write(root.join("sys/fs/cgroup").join(name), text));
        let limits = (memory_limit(&root), core_limit(&root));
        std::fs::remove_dir_all(root).unwrap();
        limits
    }

    #[test]
    fn a_container_with_its_own_namespace_has_its_limits_at_the_top() {
        let files = [("memory.max", "536870912"), ("cpu.max", "250000 100000")];
        assert_eq!(limits(VERSION_2, "0::/", &files), (Some(512 << 20), Some(2)));
    }

    #[test]
    fn the_least_limit_of_all_parents_counts_and_no_siblings() {
        let files = [
            ("a/memory.max", "1000"),
            ("a/cpu.max", "50000 100000"),
            ("a/b:c/memory.max", "3000"),
            ("a/b:c/d/memory.max", "max"),
            ("a/b:c/d/cpu.max", "max 100000"),
            ("a/sibling/memory.max", "1"),
        ];
        assert_eq!(limits(VERSION_2, "0::/a/b:c/d", &files), (Some(1000), Some(1)));
    }

    #[test]
    fn version_1_has_a_group_for_each_controller() {
        let files = [
            ("memory/job/memory.limit_in_bytes", "4096"),
            ("memory/job/step/memory.limit_in_bytes", "9223372036854771712"),
            ("cpu,cpuacct/cpu.cfs_quota_us", "-1"),
            ("cpu,cpuacct/cpu.cfs_period_us", "100000"),
            ("cpu,cpuacct/other/cpu.cfs_quota_us", "400000"),
            ("cpu,cpuacct/other/cpu.cfs_period_us", "100000"),
        ];
        let memberships = "5:cpuset:/\n4:memory:/job/step\n2:cpu,cpuacct:/other\n0::/";
        assert_eq!(limits(VERSION_1, memberships, &files), (Some(4096), Some(4)));
    }

    #[test]
    fn a_container_may_mount_only_its_own_group_and_hide_its_parents() {
        let mounts = r"40 36 0:36 /pods/my\040pod\134x2d1 /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory";
        let files = [
            ("memory/memory.limit_in_bytes", "8192"),
            ("memory/memory.stat", "rss 1\nhierarchical_memory_limit 4096"),
        ];
        assert_eq!(limits(mounts, r"4:memory:/pods/my pod\x2d1", &files[..1]).0, Some(8192));
        assert_eq!(limits(mounts, r"4:memory:/pods/my pod\x2d1", &files).0, Some(4096));
        assert_eq!(limits(mounts, "4:memory:/elsewhere", &files).0, None);
    }

    #[test]
    fn missing_and_malformed_files_set_no_limit() {
        assert_eq!(limits("", "", &[]), (None, None));
        assert_eq!(
            limits(VERSION_2, "0::/gone", &[("memory.max", "much"), ("cpu.max", "1 0")]),
            (None, None)
        );
        assert_eq!(limits(VERSION_2, "0::/../outside", &[("memory.max", "1")]), (None, None));
    }
}
