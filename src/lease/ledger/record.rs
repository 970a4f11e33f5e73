//! What the file of a lease or a waiter holds.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::name::Phase;
use crate::config::WHOLE;
use crate::gpu::{Device, Vendor};
use crate::lease::owner::Owner;
use crate::lease::rules::{Unit, Want};
use crate::linux::clock::{date_of, since_boot, unix_time};
use crate::linux::life::Life;
use crate::linux::tree::Node;
use crate::request::{Reading, Token};
use crate::text::cut;

/// The format of [`Record`]. A new field has a default; any other change needs a new version.
const VERSION: u32 = 1;
const MAX_SIZE: usize = 64 << 10;
const MAX_DEVICES: usize = 1024;

/// Who a lease is for.
pub struct Holder {
    /// The name that its user knows it by.
    pub label: String,
    /// The container's id. A command on the host has none.
    pub id: Option<String>,
    pub life: Life,
    /// Those terms that do not follow from what it wants.
    pub terms: Terms,
    /// The phase that its lease begins in. `None` if it only wants to know what it would get.
    pub phase: Option<Phase>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Record {
    version: u32,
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
    /// Whether it is a `rungpuctl run`.
    pub is_run: bool,
    /// A waiter's is that of the process that waits.
    pub life: Life,
    /// The first release had none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    terms: Option<Terms>,
}

/// What a shared server needs to know of a lease.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default = "Terms::unstated")]
pub struct Terms {
    pub vendor: Vendor,
    /// It counts only in a file of root's. See [`Owner::of_file`].
    pub owner: Option<Owner>,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_time: Option<u64>,
    /// How many seconds it was in the queue.
    pub waited: u64,
    /// The hash of the secret that a container needs to join it.
    pub secret: Option<String>,
    /// The token of the `rungpuctl run` that it has joined.
    pub joins: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    /// The moment of [`Record::since`], on the boot clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub began: Option<Duration>,
    /// Whether it has joined with a count, and has a part of the run's GPUs to itself.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub divides_run: bool,
    /// The job that it belongs to, where that is neither its own token nor the one that it joins.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    /// Whether that job is a `rungpuctl run`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub job_is_run: bool,
    /// Whether it was given to a container that was running already.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_attached: bool,
    /// The `RUNGPU_TIME` of that container, in seconds from the container's start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container_time: Option<u64>,
    /// How the command of a `rungpuctl run` has ended, as a shell would give it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_status: Option<u8>,
    /// The first process of the container that a waiter waits for, if that exists already.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container_pid: Option<u32>,
    /// The UUIDs of the further devices that a waiter could take, but for a drain, a reservation
    /// or a booking.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kept_from: Vec<String>,
    /// The number of its Slurm job. In a file of root's it has been verified.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slurm_job: Option<u32>,
    /// The devices that it has only while commands run, each with the names of those commands.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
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
    pub fn new(vendor: Vendor) -> Self {
        Self {
            vendor,
            owner: None,
            hint: None,
            share: None,
            weight: None,
            max_gpus: None,
            time: None,
            max_time: None,
            waited: 0,
            secret: None,
            joins: None,
            origin: None,
            began: None,
            divides_run: false,
            job: None,
            job_is_run: false,
            is_attached: false,
            container_time: None,
            exit_status: None,
            container_pid: None,
            kept_from: Vec::new(),
            slurm_job: None,
            loans: BTreeMap::new(),
        }
    }

    fn unstated() -> Self {
        Self::new(Vendor::of_unnamed())
    }
}

impl Record {
    /// One that begins now.
    pub fn new(holder: &Holder, want: &Want, devices: &[Device]) -> Self {
        let weight = want.weight(devices);
        Self {
            version: VERSION,
            label: cut(&holder.label, 128),
            id: holder.id.as_ref().map(|id| cut(id, 256)),
            since: unix_time(),
            devices: devices.iter().map(|device| device.uuid().into()).collect(),
            units: devices.iter().map(Unit::of).collect(),
            count: want.count.unwrap_or(devices.len()),
            wants_all: want.is_all,
            is_run: holder.id.is_none(),
            life: holder.life.clone(),
            terms: Some(Terms {
                owner: Some(want.owner.clone()),
                share: want.share,
                // On reserved GPUs a job may have asked for longer.
                max_time: want.max_time.map(|max| max.max(want.time.unwrap_or_default()).as_secs()),
                weight: (weight != WHOLE).then_some(weight),
                began: Some(since_boot()),
                ..holder.terms.clone()
            }),
        }
    }

    pub(super) fn read(file: &Node) -> Result<Self> {
        parse(&file.read(MAX_SIZE)?)
    }

    pub fn terms(&self) -> &Terms {
        static NONE: LazyLock<Terms> = LazyLock::new(Terms::unstated);
        self.terms.as_ref().unwrap_or(&NONE)
    }

    pub fn terms_mut(&mut self) -> &mut Terms {
        self.terms.get_or_insert_with(Terms::unstated)
    }

    /// What each of its devices counts as, in parts of [`WHOLE`].
    pub fn weight(&self) -> u64 {
        self.terms().weight.unwrap_or(WHOLE).min(WHOLE)
    }

    /// The token of the `rungpuctl run` that it has joined.
    pub fn joined_run(&self) -> Option<Token> {
        Token::parse(self.terms().joins.as_ref()?)
    }

    /// The job that it was added to, if it is not the first lease of its job.
    pub fn added_to(&self) -> Option<Token> {
        self.terms().job.as_deref().and_then(Token::parse).or(self.joined_run())
    }

    /// The `rungpuctl run` that its container has joined, whether or not these are the run's GPUs.
    pub fn run(&self) -> Option<Token> {
        if self.terms().job_is_run { self.added_to() } else { self.joined_run() }
    }

    /// By the wall clock as it goes now, so that a jump of that is not counted as time.
    pub fn start_date(&self) -> u64 {
        self.terms().began.map_or(self.since, date_of)
    }

    /// Earlier releases noted only the date, so their leases are timed by the wall clock.
    pub fn age(&self) -> Duration {
        match self.terms().began {
            Some(began) => since_boot().saturating_sub(began),
            None => Duration::from_secs(unix_time().saturating_sub(self.since)),
        }
    }

    /// On the boot clock.
    pub fn began(&self) -> Duration {
        self.terms().began.unwrap_or_else(|| since_boot().saturating_sub(self.age()))
    }

    /// The same record with only those devices whose UUIDs pass the test.
    pub(super) fn with_devices(&self, keep: impl Fn(&String) -> bool) -> Self {
        let pairs = self.devices.iter().cloned().zip(self.units.iter().copied());
        let (devices, units): (Vec<_>, Vec<_>) = pairs.filter(|(uuid, _)| keep(uuid)).unzip();
        let mut record = Self { count: devices.len(), devices, units, ..self.clone() };
        record.terms_mut().loans.retain(|uuid, _| keep(uuid));
        record
    }
}

fn parse(bytes: &[u8]) -> Result<Record> {
    let record: Record = serde_json::from_slice(bytes)?;
    ensure!(record.version == VERSION, "a newer rungpu wrote it (version {})", record.version);
    let devices = record.devices.len() + record.terms().kept_from.len();
    ensure!(record.units.len().max(devices) <= MAX_DEVICES, "it lists too many GPUs");
    Ok(record)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// This is what the first release stored. It must open in every later one.
    const VERSION_1: &str = r#"{"version":1,"label":"train","id":"train","since":1798000000,
        "devices":["GPU-1","MIG-2"],"units":[{"minor":2,"mig":null},{"minor":0,"mig":[7,0]}],
        "count":2,"wants_all":false,"is_run":false,
        "life":{"boot":"b","pid_namespace":4026531836,"processes":[{"pid":7,"start":99}],
                "cgroup":{"path":"system.slice/a.scope","inode":5}}}"#;

    #[test]
    fn a_record_of_version_1_opens_whole() {
        let stored: serde_json::Value = serde_json::from_str(VERSION_1).unwrap();
        assert_eq!(serde_json::to_value(parse(VERSION_1.as_bytes()).unwrap()).unwrap(), stored);
    }

    #[test]
    fn a_record_with_terms_opens_whole() {
        let mut stored: serde_json::Value = serde_json::from_str(VERSION_1).unwrap();
        stored["terms"] = serde_json::json!({
            "owner": {"name": "ann", "basis": "declared"}, "hint": "x", "share": 1024, "weight": 250000,
            "max_gpus": 2000000, "time": 60, "waited": 3, "secret": "ab", "joins": "cd",
        });
        assert_eq!(
            serde_json::to_value(parse(stored.to_string().as_bytes()).unwrap()).unwrap(),
            stored
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_truncated_record_is_damaged(length in 0..VERSION_1.len()) {
            prop_assert!(parse(&VERSION_1.as_bytes()[..length]).is_err());
        }
    }
}
