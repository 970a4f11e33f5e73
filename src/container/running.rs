//! Finding the containers that we have served, from the host's processes and not from any record.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use rustix::fs::CWD;

use super::image::LINK_DIRS;
use crate::linux::tree::{Node, Tree};
use crate::linux::{mountinfo, processes};
use crate::text;

pub struct Running {
    /// Its oldest process.
    pub pid: u32,
    /// The GPUs whose nodes it has. Only its owner and root can see them.
    pub minors: Vec<u32>,
}

pub fn served() -> Vec<Running> {
    let mut all = Vec::from_iter(processes::all().filter(|(_, stat)| !processes::is_dead(stat)));
    all.sort_by_key(|(pid, stat)| (stat.starttime, *pid));
    let mut seen = HashSet::from([fs::read_link("/proc/self/ns/mnt").unwrap_or_default()]);
    let is_first =
        |pid: &u32| fs::read_link(format!("/proc/{pid}/ns/mnt")).is_ok_and(|ns| seen.insert(ns));
    let firsts = all.into_iter().map(|(pid, _)| pid).filter(is_first);
    firsts
        .filter(|pid| has_our_mount(*pid))
        .map(|pid| Running { pid, minors: minors(pid).unwrap_or_default() })
        .collect()
}

fn has_our_mount(pid: u32) -> bool {
    let table = fs::read(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
    let is_ours = |mount: mountinfo::Mount| {
        mount.fs_type == "tmpfs" && LINK_DIRS.iter().any(|dir| mount.point == Path::new(dir))
    };
    mountinfo::parse(&table).any(is_ours)
}

fn minors(pid: u32) -> Option<Vec<u32>> {
    let dev = Tree::new(Node::at(CWD, format!("/proc/{pid}/root")).ok()?).dir("/dev").ok()??;
    let names = dev.names().ok()?.take(4096);
    Some(names.filter_map(|name| text::number(name.strip_prefix("nvidia")?)).collect())
}
