//! A host and its leases for the tests here, which need no ledger and no root.

use rungpu_linux::life::Life;
use rungpu_runtime::driver::Host;
use rungpu_runtime::gpu::{Gpu, Minor, Vendor};
use rungpu_runtime::request::{Hold, Token};
use rungpu_runtime::share::lease::ledger::{Entry, Name, Phase, Record, Role, State, Terms};
use rungpu_runtime::share::lease::rules::Unit;
use rungpu_runtime::share::lease::{Basis, Owner};
use rungpu_runtime::version::Version;

/// Two GPUs, `GPU-0` and `GPU-1`, that compute nothing.
pub fn host() -> Host {
    let gpu = |index| {
        let mut gpu = Gpu {
            index,
            minor: Minor(index),
            uuid: format!("GPU-{index}"),
            ..Gpu::new(Vendor::Nvidia)
        };
        gpu.usage.percent = Some(0);
        gpu
    };
    Host { gpus: vec![gpu(0), gpu(1)], ..Host::new(Vendor::Nvidia, Version::default()) }
}

/// A run on these GPUs, whose short id is its number.
pub fn run(number: u32, label: &str, gpus: &[u32]) -> Entry {
    let token = Token(u128::from(number) << 32);
    let owner = Owner { name: "ann".into(), basis: Basis::User };
    let record = Record {
        job: token,
        role: Role::Run,
        label: label.into(),
        id: None,
        since: 0,
        devices: gpus.iter().map(|index| format!("GPU-{index}")).collect(),
        units: gpus.iter().map(|&minor| Unit { minor, mig: None }).collect(),
        count: gpus.len(),
        wants_all: false,
        life: Life::ours().unwrap(),
        terms: Terms::new(Vendor::Nvidia, owner.clone()),
    };
    let name = Name::new(token, Hold::Exclusive, Phase::FIRST, &record.units);
    Entry { name, uid: 1000, owner, record: Ok(record), state: State::Running }
}
