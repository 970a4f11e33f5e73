//! Records and entries for the tests of the rules, which need no ledger and no root.

use rungpu_linux::life::Life;

use super::ledger::{Entry, Name, Phase, Record, Role, State, Terms, new_token};
use super::owner::{Basis, Owner};
use super::rules::Unit;
use crate::gpu::{Gpu, Vendor};
use crate::request::Hold;

pub fn owner(name: &str) -> Owner {
    Owner { name: name.into(), basis: Basis::Declared }
}

/// A life that no other number has. Nothing looks whether it goes on.
pub fn life(number: u32) -> Life {
    let processes = serde_json::json!([{"pid": number, "start": 1}]);
    let life = serde_json::json!({"boot": "", "pid_namespace": 1, "processes": processes});
    serde_json::from_str(&life.to_string()).unwrap()
}

/// A container of root's that began at boot, and holds the GPUs of [`Gpu::sample`] exclusively.
pub fn container(number: u32, owner_name: &str, gpus: &[u32]) -> Entry {
    let owner = owner(owner_name);
    let token = new_token(&owner, false).unwrap();
    let record = Record {
        job: token,
        role: Role::Container,
        label: format!("c{number}"),
        id: Some(format!("id{number}")),
        since: 0,
        devices: gpus.iter().map(|gpu| Gpu::sample(*gpu).uuid).collect(),
        units: gpus.iter().map(|&minor| Unit { minor, mig: None }).collect(),
        count: gpus.len(),
        wants_all: false,
        life: life(number),
        terms: Terms::new(Vendor::Nvidia, owner.clone()),
    };
    let name = Name::new(token, Hold::Exclusive, Phase::FIRST, &record.units);
    Entry { name, uid: 0, owner, record: Ok(record), state: State::Running }
}

impl Entry {
    pub fn with(mut self, change: impl FnOnce(&mut Record)) -> Self {
        change(self.record.as_mut().unwrap());
        self
    }

    /// The same lease as a part of the job of `first`.
    pub fn in_job_of(self, first: &Entry, role: Role) -> Self {
        self.with(|record| {
            record.job = first.job_id();
            record.role = role;
        })
    }
}
