//! Room to write in a root that is read-only in fact, not merely by the runtime's flag.
//!
//! Each directory in which we must create something gets an overlay whose changes are in a
//! tmpfs. It exists only in the container's namespace, and ends up read-only too.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rungpu_linux::mountinfo;
use rungpu_linux::tree::Node;
use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Uid};

use super::mount::{Mounter, path, subdirectory};
use super::rootfs::{Rootfs, same_mount};

/// Covers `dirs`, and returns the roots of the overlays.
pub fn cover(rootfs: &Rootfs, mounter: &Mounter, dirs: Vec<Node>) -> Result<Vec<Node>> {
    if dirs.is_empty() {
        return Ok(Vec::new());
    }
    let located = dirs.into_iter().map(|dir| Ok((mounter.path_of(&dir)?, dir)));
    let mut dirs = located.collect::<Result<Vec<(PathBuf, Node)>>>()?;
    dirs.sort_by(|a, b| a.0.cmp(&b.0));
    dirs.dedup_by(|inner, outer| inner.0.starts_with(&outer.0) && same_mount(&inner.1, &outer.1));

    let mut table = Vec::new();
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    File::from(fs::openat(&mounter.procfs, "mountinfo", flags, Mode::empty())?)
        .read_to_end(&mut table)?;
    let mut points: Vec<PathBuf> = mountinfo::parse(&table).map(|mount| mount.point).collect();
    points.sort();

    let cover = |(path, dir): &(PathBuf, Node)| {
        let beneath = points.iter().filter_map(|point| point.strip_prefix(path).ok());
        let mut beneath: Vec<&Path> = beneath.filter(|rest| rest.file_name().is_some()).collect();
        beneath.dedup_by(|inner, outer| inner.starts_with(outer));
        overlay(rootfs, mounter, path, dir, &beneath).with_context(|| {
            format!(
                "the container's root is read-only, and {} cannot get an overlay",
                path.display()
            )
        })
    };
    dirs.iter().map(cover).collect()
}

/// `mounts` are the mount points beneath `lower`, which an overlay would hide.
fn overlay(
    rootfs: &Rootfs,
    mounter: &Mounter,
    at: &Path,
    lower: &Node,
    mounts: &[&Path],
) -> Result<Node> {
    let parent = lower.child("..")?.context("it was removed")?;
    let name = at.file_name().context("it is the root")?;
    // The tmpfs must be mounted somewhere, and here the overlay hides it.
    let scratch = mounter.tmpfs(rootfs, &parent, name, lower)?;
    let [upper, work] = ["upper", "work"].map(|name| subdirectory(&scratch, OsStr::new(name)));
    let (upper, work) = (upper?, work?);
    fs::chmodat(&scratch, "upper", Mode::from_raw_mode(lower.stat.st_mode), AtFlags::empty())?;
    let owner =
        (Uid::from_raw_unchecked(lower.stat.st_uid), Gid::from_raw_unchecked(lower.stat.st_gid));
    // In a user namespace the owner may have no id.
    let _ = fs::chownat(&scratch, "upper", Some(owner.0), Some(owner.1), AtFlags::empty());

    let layers =
        format!("lowerdir={},upperdir={},workdir={}", path(lower), path(&upper), path(&work));
    mounter.mount("overlay", &scratch, &layers)?;
    let is_overlay =
        |root: &Node| fs::fstatfs(root).is_ok_and(|fs| fs.f_type == libc::OVERLAYFS_SUPER_MAGIC);
    let root = parent.child(name)?.filter(|root| is_overlay(root) && !rootfs.is_bound(&root.stat));
    let root = root.filter(|root| !same_mount(root, &parent)).context("it was moved meanwhile")?;

    for point in mounts {
        if let (Some(old), Some(new)) = (lower.descend(point)?, root.descend(point)?) {
            rustix::mount::mount_bind_recursive(path(&old), path(&new))
                .with_context(|| format!("cannot keep the mount on {}", point.display()))?;
        }
    }
    Ok(root)
}
