//! The container that `attach` or `detach` is for, and whether its GPUs can safely be changed.

use anyhow::{Context, Result, bail, ensure};
use rungpu_linux::life::Life;
use rungpu_linux::{processes, user};
use rungpu_runtime::container::Target;
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::oci::bundle::Bundle;
use rungpu_runtime::request::{Container, Reading, Token};
use rungpu_runtime::share::allocated_by::AllocatedBy;
use rungpu_runtime::share::lease::Owner;
use rungpu_runtime::share::lease::ledger::Role;
use rungpu_runtime::start::Addition;
use rungpu_runtime::start::given_nodes::opens_any_gpu;
use rungpu_runtime::start::served::Served;
use rungpu_runtime::text::Quoted;

use crate::ways::found;

const OPENS_ANY_GPU: &str =
    "is privileged, so it could open any GPU whatever we do; start it without that";

/// A running container.
pub struct Running {
    pub(super) container: Container,
    pub(super) reading: Reading,
    pub(super) life: Life,
    pid: u32,
    /// `None` if we have never served it.
    owner: Option<Owner>,
    /// The one that we have served it for.
    pub(super) vendor: Option<Vendor>,
    job: Token,
    role: Role,
}

impl Running {
    pub fn named(name: &str) -> Result<Self> {
        ensure_root()?;
        let served = Served::named(name)?;
        let (pid, _) = *served.record().life.living().first().context("the container is ending")?;
        Self::new(pid, Some(served))
    }

    /// `None` if it has ended.
    pub(super) fn with_life(life: &Life) -> Result<Option<Self>> {
        match (Served::with_life(life)?, life.living().first()) {
            (Some(served), Some(&(pid, _))) => Self::new(pid, Some(served)).map(Some),
            _ => Ok(None),
        }
    }

    /// The one that has this process.
    pub fn with_pid(pid: u32) -> Result<Self> {
        ensure_root()?;
        let first =
            processes::first_beside(pid).with_context(|| format!("there is no process {pid}"))?;
        let served =
            Served::find(|record| record.life.living().iter().any(|&(pid, _)| pid == first))?;
        Self::new(first, served)
    }

    fn new(pid: u32, served: Option<Served>) -> Result<Self> {
        let record = served.as_ref().map(Served::record);
        let origin = record.and_then(|record| record.terms.origin.as_ref());
        // `runc run` needs its bundle only to start, so that may be gone.
        let bundle = origin.and_then(|origin| Bundle::open(&origin.bundle, &origin.spec).ok());
        let mut container = match bundle.and_then(|bundle| bundle.container("").ok()) {
            Some(container) => container,
            None => found::describe(pid)?,
        };
        if let Some(record) = record {
            container.id = record.id.clone();
            container.name = Some(record.label.clone());
        }
        let life = Target::running(pid, &container)?.life()?;
        Ok(Self {
            reading: origin.map_or(Reading::Plain, |origin| origin.reading),
            job: record.map_or(Token::of_life(&life), |record| record.job),
            role: record.map_or(Role::Container, |record| record.role),
            vendor: record.map(|record| record.terms.vendor),
            owner: served.map(|served| served.owner),
            container,
            life,
            pid,
        })
    }

    pub fn name(&self) -> &str {
        self.container.name.as_deref().unwrap_or_default()
    }

    pub(super) fn addition(&self) -> Addition {
        Addition { owner: self.owner.clone(), job: self.job, role: self.role.of_addition() }
    }

    /// Fails unless this vendor's GPUs can be given to it and taken again.
    pub(super) fn ensure_takes(&self, vendor: Vendor) -> Result<()> {
        let name = Quoted(self.name());
        if let Some(own) = self.vendor.filter(|own| *own != vendor) {
            bail!(
                "{name} was started for {}'s GPUs, and can have those of only one make; name one as in \
                 `{}:0`, or start it with {}=none",
                own.names().title,
                own.name(),
                vendor.names().variable
            );
        }
        ensure!(!opens_any_gpu(&self.container, vendor)?, "{name} {OPENS_ANY_GPU}");
        Ok(())
    }

    /// The container, unless changing its GPUs would mislead someone.
    pub(super) fn target(&self) -> Result<Target<'_>> {
        let container = &self.container;
        let target = Target::running(self.pid, container)?;
        let name = Quoted(self.name());
        ensure!(
            AllocatedBy::of(container) == AllocatedBy::Rungpu,
            "{name} belongs to Kubernetes, whose kubelet decides which GPUs it has; change the pod \
             instead"
        );
        ensure!(!container.privileged, "{name} {OPENS_ANY_GPU}");
        ensure!(
            target.filters_devices()?,
            "nothing filters the devices of {name}, so a GPU could not be taken from it again; it \
             is rootless, or has no cgroup of its own"
        );
        ensure!(target.owns_dev()?, "the /dev of {name} is a volume, which rungpu does not change");
        Ok(target)
    }
}

fn ensure_root() -> Result<()> {
    ensure!(!user::is_rootless(), "only root can change the GPUs of a running container; use sudo");
    Ok(())
}
