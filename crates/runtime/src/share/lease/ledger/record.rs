//! What the ledger knows of a lease or a waiter.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use rungpu_linux::clock::{date_of, since_boot, unix_time};
use rungpu_linux::life::Life;
use serde::{Deserialize, Serialize};

use super::name::Phase;
use super::role::Role;
use crate::config::WHOLE;
use crate::gpu::{Device, Vendor};
use crate::request::{Reading, Token};
use crate::share::lease::owner::Owner;
use crate::share::lease::rules::{Unit, Want};
use crate::text::cut;

/// The part of a record that is known before any GPU has been chosen.
pub struct Draft {
    /// The name that its user knows it by.
    pub label: String,
    /// The container's id. A command on the host has none.
    pub id: Option<String>,
    /// The job that it is added to. Otherwise it begins one, whose id is its token.
    pub job: Option<Token>,
    pub role: Role,
    pub life: Life,
    pub terms: Terms,
    /// The phase that its lease begins in. `None` if it only wants to know what it would get.
    pub phase: Option<Phase>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Record {
    /// The id of its job, which stays the same while the job's leases come and go.
    pub job: Token,
    pub role: Role,
    /// The holder as its user knows it. It is only ever shown.
    pub label: String,
    /// The container's id, which is no key either.
    pub id: Option<String>,
    /// When it was granted or began to wait, in seconds since 1970.
    pub since: u64,
    /// The UUIDs of what it holds, or could take.
    pub devices: Vec<String>,
    pub units: Vec<Unit>,
    /// How many of them it wants.
    pub count: usize,
    /// Whether it asked for `all`.
    pub wants_all: bool,
    /// A waiter's is that of the process that waits.
    pub life: Life,
    pub terms: Terms,
}

/// What a shared server needs to know of a lease.
#[derive(Clone, Deserialize, Serialize)]
pub struct Terms {
    pub vendor: Vendor,
    /// It counts only in a file of root's. See [`Owner::of_file`].
    pub owner: Owner,
    /// Whom to ask about a job whose owner is unknown.
    pub hint: Option<String>,
    /// The bytes that it books on each device.
    pub share: Option<u64>,
    /// What each device counts as, in parts of [`WHOLE`], unless that is a whole GPU.
    pub weight: Option<u64>,
    /// A waiter's quota, in the same parts.
    pub max_gpus: Option<u64>,
    /// The time limit that it asked for, in seconds.
    pub time: Option<u64>,
    /// The `max-time` that it was granted under, in seconds.
    pub max_time: Option<u64>,
    /// How many seconds it was in the queue.
    pub waited: u64,
    /// The moment of [`Record::since`], on the boot clock.
    pub began: Duration,
    /// The hash of the secret that a container needs to join it.
    pub secret: Option<String>,
    pub origin: Option<Origin>,
    /// For attached GPUs, the container's own `RUNGPU_TIME`, in seconds from the container's start.
    pub container_time: Option<u64>,
    /// How the command of a `rungpuctl run` has ended, as a shell would give it.
    pub exit_status: Option<u8>,
    /// The first process of the container that a waiter waits for, if that exists already.
    pub container_pid: Option<u32>,
    /// The UUIDs of the further devices that a waiter could take, but for a drain, a reservation or
    /// a booking.
    #[serde(default)]
    pub kept_from: Vec<String>,
    /// The number of its Slurm job. In a file of root's it has been verified.
    pub slurm_job: Option<u32>,
    /// The IMEX channels of the Slurm job that a `rungpuctl run` is in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub imex_channels: Vec<u32>,
    /// The user whose processes an outside job is. Those of a rootful container have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outside_user: Option<u32>,
    /// The devices that it has only while commands run, each with the names of those commands.
    #[serde(default)]
    pub loans: BTreeMap<String, Vec<String>>,
}

/// How to read a container's request again.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Origin {
    pub bundle: PathBuf,
    /// Its `config.json`.
    pub spec: PathBuf,
    pub reading: Reading,
}

impl Terms {
    pub fn new(vendor: Vendor, owner: Owner) -> Self {
        Self {
            vendor,
            owner,
            hint: None,
            share: None,
            weight: None,
            max_gpus: None,
            time: None,
            max_time: None,
            waited: 0,
            began: Duration::ZERO,
            secret: None,
            origin: None,
            container_time: None,
            exit_status: None,
            container_pid: None,
            kept_from: Vec::new(),
            slurm_job: None,
            imex_channels: Vec::new(),
            outside_user: None,
            loans: BTreeMap::new(),
        }
    }
}

impl Record {
    /// One that begins now, under this token.
    pub fn new(token: Token, draft: &Draft, want: &Want, devices: &[Device]) -> Self {
        let weight = want.weight(devices);
        Self {
            job: draft.job.unwrap_or(token),
            role: draft.role,
            label: cut(&draft.label, 128),
            id: draft.id.as_ref().map(|id| cut(id, 256)),
            since: unix_time(),
            devices: devices.iter().map(|device| device.uuid().into()).collect(),
            units: devices.iter().map(Unit::of).collect(),
            count: want.count.unwrap_or(devices.len()),
            wants_all: want.is_all,
            life: draft.life.clone(),
            terms: Terms {
                share: want.share,
                // On reserved GPUs a job may have asked for longer.
                max_time: want.max_time.map(|max| max.max(want.time.unwrap_or_default()).as_secs()),
                weight: (weight != WHOLE).then_some(weight),
                began: since_boot(),
                ..draft.terms.clone()
            },
        }
    }

    pub fn is_run(&self) -> bool {
        self.role == Role::Run
    }

    /// The token under which its GPUs were granted, given its own.
    pub fn grant(&self, own: Token) -> Token {
        if self.role.has_runs_gpus() { self.job } else { own }
    }

    /// What each of its devices counts as, in parts of [`WHOLE`].
    pub fn weight(&self) -> u64 {
        self.terms.weight.unwrap_or(WHOLE).min(WHOLE)
    }

    /// By the wall clock as it goes now, so that a jump of that is not counted as time.
    pub fn start_date(&self) -> u64 {
        date_of(self.terms.began)
    }

    pub fn age(&self) -> Duration {
        since_boot().saturating_sub(self.terms.began)
    }

    /// The same record with only those devices whose UUIDs pass the test.
    pub(super) fn with_devices(&self, keep: impl Fn(&String) -> bool) -> Self {
        let pairs = self.devices.iter().cloned().zip(self.units.iter().copied());
        let (devices, units): (Vec<_>, Vec<_>) = pairs.filter(|(uuid, _)| keep(uuid)).unzip();
        let mut record = Self { count: devices.len(), devices, units, ..self.clone() };
        record.terms.loans.retain(|uuid, _| keep(uuid));
        record
    }
}
