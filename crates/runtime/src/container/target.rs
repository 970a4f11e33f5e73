//! A live container, and carrying out a plan in it.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rungpu_linux::cgroup::CgroupId;
use rungpu_linux::device_filter::{self, DeviceNumber};
use rungpu_linux::life::Life;
use rungpu_linux::tree::Node;
use rungpu_linux::{mountinfo, processes, user};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use super::cgroup::Cgroup;
use super::change::Change;
use super::mount::{Mounter, SOURCE};
use super::namespaces::Namespaces;
use super::process::Process;
use super::rootfs::Rootfs;
use super::{apply, labelled, mark, prepare};
use crate::logging::TO_USER;
use crate::plan::{Access, Action, Plan, Step};
use crate::request::Container;

pub struct Target<'a> {
    pub rootfs: Rootfs,
    container: &'a Container,
    /// `None` if we are in the container's mount namespace already.
    process: Option<Process>,
    cgroup: Option<Cgroup>,
    takes_nodes: bool,
    /// Whether its cgroup is still as `config.json` says. We may have changed that of one that runs.
    is_as_specified: bool,
    is_served: OnceCell<bool>,
    life: OnceCell<Life>,
}

impl<'a> Target<'a> {
    /// A container that we reach from the host, through its first process.
    pub fn process(pid: u32, container: &'a Container) -> Result<Self> {
        let rootfs = Rootfs::path(container)?;
        let process = Process::open(pid)?;
        let root = process.root(&rootfs)?;
        Self::through(process, root, container)
    }

    /// A container that has long had its root, which the host may no longer show at any path.
    pub fn running(pid: u32, container: &'a Container) -> Result<Self> {
        let process =
            Process::open(pid).with_context(|| format!("process {pid} is in no container"))?;
        let root = process.own_root()?;
        Ok(Self { is_as_specified: false, ..Self::through(process, root, container)? })
    }

    fn through(process: Process, root: Node, container: &'a Container) -> Result<Self> {
        let cgroup = Cgroup::of(&process)?;
        Ok(Self {
            cgroup,
            process: Some(process),
            ..Self::new(Rootfs::new(root, container), container)
        })
    }

    fn new(rootfs: Rootfs, container: &'a Container) -> Self {
        Self {
            rootfs,
            container,
            process: None,
            cgroup: None,
            takes_nodes: true,
            is_as_specified: true,
            is_served: OnceCell::new(),
            life: OnceCell::new(),
        }
    }

    /// A container in whose mount namespace we were started, before its `pivot_root`.
    pub fn current_namespace(container: &'a Container) -> Result<Self> {
        let rootfs = Rootfs::open(container)?;

        // On the host, nothing would be mounted on the root's /proc, unless it is used as a chroot.
        ensure!(
            rootfs.in_procfs("/proc".as_ref())?.is_some()
                && processes::mounts("self") != processes::mounts(1),
            "this is not a container with its /proc mounted: this must run in its mount namespace, \
             as a createContainer hook does, or be given --pid"
        );
        Ok(Self::new(rootfs, container))
    }

    /// For a caller that makes the device nodes itself.
    pub fn without_nodes(self) -> Self {
        Self { takes_nodes: false, ..self }
    }

    /// Whether one of our hooks had given it the driver before we came.
    pub fn is_served(&self) -> Result<bool> {
        if let Some(&known) = self.is_served.get() {
            return Ok(known);
        }
        let is_served = mark::is_served(&self.rootfs)?;
        Ok(*self.is_served.get_or_init(|| is_served))
    }

    /// The processes whose end is the container's end.
    pub fn life(&self) -> Result<Life> {
        if let Some(known) = self.life.get() {
            return Ok(known.clone());
        }
        let pid = self.pid().or_else(processes::first_in_our_mounts);
        let pid = pid.context("cannot find the container's process")?;
        let life = Life::new(&[pid], self.cgroup.as_ref().map(|cgroup| cgroup.path.as_path()))?;
        Ok(self.life.get_or_init(|| life).clone())
    }

    /// Its cgroup, if it has one of its own and that is of version 2.
    pub fn unified_cgroup(&self) -> Option<&Path> {
        self.cgroup.as_ref().filter(|cgroup| cgroup.unified).map(|cgroup| cgroup.path.as_path())
    }

    pub fn filters_devices(&self) -> Result<bool> {
        self.cgroup.as_ref().map_or(Ok(false), Cgroup::is_filtered)
    }

    pub fn owns_dev(&self) -> Result<bool> {
        self.rootfs.has_room_at(Path::new("/dev"))
    }

    /// The pids and start times of its processes that have one of these devices open.
    pub fn processes_with(&self, numbers: &[DeviceNumber]) -> Vec<(u32, u64)> {
        let cgroup = self.cgroup.as_ref().and_then(|cgroup| CgroupId::at(&cgroup.path));
        let members = cgroup.iter().flat_map(CgroupId::processes);
        members.filter(|(pid, _)| processes::has_open(*pid, numbers)).collect()
    }

    /// Where we have mounted a file system in it.
    pub fn our_mounts(&self) -> Vec<PathBuf> {
        let mounts = self.pid().into_iter().flat_map(mountinfo::of);
        mounts.filter(|mount| mount.source == Path::new(SOURCE)).map(|mount| mount.point).collect()
    }

    fn pid(&self) -> Option<u32> {
        self.process.as_ref().map(|process| process.pid)
    }

    /// Lets it open the plan's nodes, and not the withdrawn.
    pub fn set_devices(&self, plan: &Plan) -> Result<()> {
        let rules = &self.container.device_rules;
        let mut change = Change {
            allow: plan.nodes.numbers(),
            deny: plan.withdrawn.iter().map(|node| node.number).collect(),
        };
        if self.is_as_specified {
            change.allow.retain(|&number| !device_filter::allows(rules, number));
        }
        let Some(cgroup) = &self.cgroup else {
            ensure!(
                change.deny.is_empty() || user::is_rootless(),
                "cannot take GPUs from the container, because it has no cgroup of its own"
            );
            return Ok(());
        };
        if change.allow.is_empty() && change.deny.is_empty() {
            return Ok(());
        }
        plan.nodes.link_for_systemd();
        cgroup.change(&change, rules)
    }

    pub fn apply(&self, mut steps: Vec<Step>) -> Result<()> {
        steps.retain(|step| {
            self.takes_nodes || !matches!(step.action, Action::Bind { access: Access::Device, .. })
        });
        // A node in a volume is not ours to remove, and the cgroup has closed it already.
        let removes = |step: &&mut Step| step.action == Action::Remove;
        if steps.iter_mut().any(|step| removes(&step)) && self.filters_devices()? {
            steps.iter_mut().filter(removes).for_each(|step| step.optional = true);
        }
        let left_out = match &self.process {
            Some(process) => self.apply_from_outside(process, steps)?,
            None => self.carry_out(steps, None)?,
        };
        if let Some((first, others)) = left_out.split_first() {
            let more = if others.is_empty() { "" } else { " (debug-log lists the other parts)" };
            log::warn!(target: TO_USER, "a part of the driver is left out: {first}{more}");
            others.iter().for_each(|warning| log::debug!("{warning}"));
        }
        Ok(())
    }

    fn apply_from_outside(&self, process: &Process, steps: Vec<Step>) -> Result<Vec<String>> {
        let pivoted = process.has_pivoted(&self.rootfs.tree)?;
        // Without it, resolving a path takes a procfs that knows us, and the container's does not.
        let has_openat2 =
            || openat2(CWD, "/", OFlags::PATH, Mode::empty(), ResolveFlags::empty()).is_ok();
        ensure!(
            !pivoted || has_openat2(),
            "before Linux 5.6 a container cannot be served after `runc create`; run rungpu-hook as \
             a hook"
        );
        let namespaces = process.namespaces()?;
        namespaces.visit(|| {
            // After pivot_root the sources must be cloned on the host. An ordinary user may do that
            // only in a copy of the host's mounts that belongs to the container's user namespace.
            if pivoted && user::is_rootless() {
                namespaces.copy_hosts_mounts()?;
            }
            self.carry_out(steps, Some(&namespaces))
        })
    }

    /// Joins `namespaces`, unless we are in the container's already. Returns a warning for each
    /// optional step that failed.
    fn carry_out(&self, steps: Vec<Step>, namespaces: Option<&Namespaces>) -> Result<Vec<String>> {
        // Once we are in the container's mount namespace, host paths may lead anywhere.
        let mut work = prepare::prepare(&self.rootfs, steps)?;
        let mounter = Mounter::new(self.container.mount_label.as_deref())?;
        if let Some(namespaces) = namespaces {
            let needs_copies = mounter.has_label() || work.has_nodes_for_all();
            if needs_copies && namespaces.has_own_users() && !user::is_rootless() {
                labelled::bind_copies_of_nodes(&mut work, &mounter)?;
            }
            namespaces.join(self.container.user)?;
        }
        apply::apply(&self.rootfs, &mounter.start()?, work)
    }
}
