//! Keeping two starts from one bundle apart. The runtime reads `config.json` only after the shim has
//! gone, so until the shim's hook has run the file must stay as it is.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::share::lease::ledger::{Entry, Ledger, Name};

/// The time between a shim and its hook is the runtime's: a fraction of a second.
const PATIENCE: Duration = Duration::from_secs(30);

/// The other shim that is starting a container from the bundle of `own`.
pub fn rival(ledger: &Ledger, names: &[Name], own: &Name) -> Option<Entry> {
    let mut rivals = names.iter().filter(|other| other.starts_from_same_bundle(own));
    rivals.find_map(|other| ledger.examine(other.clone()))
}

pub fn wait_until_free(ledger: &Ledger, own: &Name) -> Result<()> {
    let began = Instant::now();
    while let Some(other) = rival(ledger, &ledger.list()?, own) {
        ensure!(
            began.elapsed() < PATIENCE,
            "{} is being created from the same bundle, and has not finished; give each container \
             a bundle of its own",
            other.label()
        );
        std::thread::sleep(Duration::from_millis(8));
    }
    Ok(())
}
