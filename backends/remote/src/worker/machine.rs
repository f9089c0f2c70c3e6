//! How much memory this process may have: what the machine has, and what its cgroups allow.

use std::fs;
use std::path::{Component, Path, PathBuf};

use procfs_core::process::MountInfo;
use procfs_core::{FromBufRead, ProcessCGroup, ProcessCGroups};

/// What devices without a limit may take together: three quarters of the machine's or the
/// container's memory, or of 16 GiB where the system does not tell.
pub fn machine_memory() -> usize {
    let root = Path::new("/");
    let installed = installed_memory(root).unwrap_or(16 << 30);
    let bytes = installed.min(cgroup_limit(root).unwrap_or(u64::MAX));
    crate::wire::size(bytes / 4 * 3)
}

/// In bytes, from the line `MemTotal: 16384 kB` that Linux provides.
fn installed_memory(root: &Path) -> Option<u64> {
    let kib = number_after(&root.join("proc/meminfo"), "MemTotal:")?;
    Some(kib.saturating_mul(1024))
}

/// The number that follows `key` on some line of a file.
fn number_after(file: &Path, key: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// The lowest memory limit of this process's cgroups and their ancestors, in the file system at
/// `root`. A system may have both versions of cgroups at once.
fn cgroup_limit(root: &Path) -> Option<u64> {
    let memberships = fs::read(root.join("proc/self/cgroup")).unwrap_or_default();
    let memberships =
        ProcessCGroups::from_buf_read(&memberships[..]).map_or(Vec::new(), |all| all.0);
    // A mount point's name need not be UTF-8, which must not hide the other lines.
    let mounts = fs::read(root.join("proc/self/mountinfo")).unwrap_or_default();
    let mounts = String::from_utf8_lossy(&mounts);

    let mut folders = Vec::new();
    for mount in mounts
        .lines()
        .filter_map(|line| MountInfo::from_line(line).ok())
    {
        if let Some(cgroup) = memberships
            .iter()
            .find(|cgroup| limits_memory(&mount, cgroup))
        {
            let mount_point = unescape(&mount.mount_point.to_string_lossy());
            let top = root.join(mount_point.strip_prefix("/").unwrap_or(&mount_point));
            let own = path_below(&unescape(&mount.root), Path::new(&cgroup.pathname));
            folders.extend(own.ancestors().map(|ancestor| top.join(ancestor)));
        }
    }
    // Without `/proc`, a container's own limit is still in the usual place.
    if folders.is_empty() {
        folders.push(root.join("sys/fs/cgroup"));
        folders.push(root.join("sys/fs/cgroup/memory"));
    }
    folders.iter().filter_map(|folder| limit_in(folder)).min()
}

/// Whether `mount` shows the hierarchy that `cgroup` is in, and that can limit memory.
fn limits_memory(mount: &MountInfo, cgroup: &ProcessCGroup) -> bool {
    match mount.fs_type.as_str() {
        "cgroup2" => cgroup.hierarchy == 0,
        "cgroup" => {
            mount.super_options.contains_key("memory")
                && cgroup.controllers.iter().any(|name| name == "memory")
        }
        _ => false,
    }
}

/// Where a cgroup is below a mount that shows the hierarchy from `shown` down. One that is out of
/// sight, as it can be across namespaces, is taken to be at the top.
fn path_below<'a>(shown: &Path, cgroup: &'a Path) -> &'a Path {
    let descends = |path: &&Path| {
        path.components()
            .all(|part| matches!(part, Component::Normal(_)))
    };
    let below = cgroup.strip_prefix(shown).ok().filter(descends);
    below.unwrap_or(Path::new(""))
}

/// `mountinfo` writes these four characters in octal.
fn unescape(path: &str) -> PathBuf {
    let path = path.replace("\\040", " ").replace("\\011", "\t");
    path.replace("\\012", "\n").replace("\\134", "\\").into()
}

/// The lowest limit that one cgroup's folder states. A limit that is not set reads `max`, or is
/// huge.
fn limit_in(folder: &Path) -> Option<u64> {
    let limits = [
        // Version 2. Above `memory.high` the process is throttled until it shrinks.
        ("memory.max", ""),
        ("memory.high", ""),
        // Version 1, which also tells the limits of ancestors that are out of sight.
        ("memory.limit_in_bytes", ""),
        ("memory.stat", "hierarchical_memory_limit "),
    ];
    let read = |&(file, key): &(&str, &str)| number_after(&folder.join(file), key);
    limits.iter().filter_map(read).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    const V2: &str = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n";

    fn limit(cgroups: &str, mounts: &str, files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        let process = [
            ("proc/self/cgroup", cgroups),
            ("proc/self/mountinfo", mounts),
        ];
        for (name, text) in process.iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        cgroup_limit(root.path())
    }

    #[test]
    fn the_lowest_limit_among_a_cgroup_and_its_ancestors_holds() {
        let files = |parent, own| {
            [
                ("sys/fs/cgroup/a/memory.max", parent),
                ("sys/fs/cgroup/a/b/memory.max", own),
                ("sys/fs/cgroup/a/sibling/memory.max", "1\n"),
                ("sys/fs/cgroup/a/b/child/memory.max", "2\n"),
            ]
        };
        assert_eq!(limit("0::/a/b\n", V2, &files("900\n", "500\n")), Some(500));
        assert_eq!(limit("0::/a/b\n", V2, &files("300\n", "500\n")), Some(300));
        assert_eq!(limit("0::/a/b\n", V2, &files("300\n", "max\n")), Some(300));
        assert_eq!(limit("0::/a/b\n", V2, &files("max\n", "max\n")), None);
        let throttled = [("sys/fs/cgroup/a/memory.high", "70\n")];
        assert_eq!(limit("0::/a/b\n", V2, &throttled), Some(70));
    }

    #[test]
    fn version_1_is_read_beside_version_2_wherever_it_is_mounted() {
        let cgroups = "5:cpu:/other\n4:hugetlb,memory:/jobs/7\n0::/user\n";
        let mounts = "not a mount\n\
            31 23 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n\
            32 23 0:28 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
            33 23 0:29 / /my\\040groups rw - cgroup cgroup rw,hugetlb,memory\n";
        let files = [
            ("my groups/memory.limit_in_bytes", "9223372036854771712\n"),
            ("my groups/jobs/memory.limit_in_bytes", "800\n"),
            ("my groups/jobs/7/memory.limit_in_bytes", "9000\n"),
            ("my groups/other/memory.limit_in_bytes", "1\n"),
        ];
        assert_eq!(limit(cgroups, mounts, &files), Some(800));
    }

    #[test]
    fn a_container_sees_only_its_own_part_of_the_hierarchy() {
        let mounts = "33 23 0:29 /docker/1 /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n";
        let own = ("sys/fs/cgroup/memory/memory.limit_in_bytes", "600\n");
        let inner = ("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "500\n");
        let hidden = (
            "sys/fs/cgroup/memory/memory.stat",
            "rss 1\nhierarchical_memory_limit 400\n",
        );
        assert_eq!(
            limit("4:memory:/docker/1\n", mounts, &[own, inner]),
            Some(600)
        );
        assert_eq!(
            limit("4:memory:/docker/1/job\n", mounts, &[own, inner]),
            Some(500)
        );
        assert_eq!(
            limit("4:memory:/docker/1\n", mounts, &[own, hidden]),
            Some(400)
        );

        let files = [
            ("sys/fs/cgroup/memory.max", "700\n"),
            ("sys/fs/a/memory.max", "1\n"),
        ];
        assert_eq!(limit("0::/\n", V2, &files), Some(700));
        assert_eq!(limit("0::/../a\n", V2, &files), Some(700));
        assert_eq!(limit("", "", &files), Some(700));
    }
}
