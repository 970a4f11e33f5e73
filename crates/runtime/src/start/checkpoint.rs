//! Checkpoints of containers that have GPUs.
//!
//! CRIU saves the container's `/dev` and our mounts, so the container can come back only to the
//! same GPUs and the same driver. `rungpu.json` in the checkpoint's directory says which those are.
//! What is in the GPUs' memory is the business of CRIU's CUDA plugin.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rungpu_linux::file;
use serde::{Deserialize, Serialize};

use super::served::Served;
use crate::config::Loaded;
use crate::driver::{Host, Refresh};
use crate::gpu::Minor;
use crate::request::{DeviceList, Hold, Selection};
use crate::state;
use crate::state::json::{self, Format};
use crate::version::Version;
use crate::{makes, select};

/// CRIU reads this variable, and runtimes pass it on.
pub const CRIU_CONFIG: &str = "CRIU_CONFIG_FILE";

#[derive(Deserialize, Serialize)]
pub struct Note {
    driver: Version,
    /// Each GPU's UUID, and the minor of the node that the container has for it.
    devices: Vec<(String, u32)>,
}

impl Format for Note {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 1 << 20;
}

/// Leaves the note if the container is one of ours, and says whether it is.
pub fn note(id: &str, dir: &Path, loaded: &Loaded) -> Result<bool> {
    let served = Served::find(|record| record.id.as_deref() == Some(id))
        .context("cannot tell which GPUs the container has, so it could not be restored")?;
    let Some(served) = served else { return Ok(false) };
    let host = makes::discover(served.record().terms.vendor, loaded.strict()?, Refresh::Never)?;
    let devices = select::by_uuids(&served.devices(), &host)?;
    let devices = devices.iter().map(|device| (device.uuid().into(), device.gpu.minor.0)).collect();
    let note = Note { driver: host.driver.clone(), devices };
    file::save(&dir.join(state::CHECKPOINT), &serde_json::to_vec(&json::versioned(&note))?)
        .with_context(|| format!("cannot write to {}", dir.display()))?;
    Ok(true)
}

/// A config for CRIU under which it takes the driver's mounts from the host, as it does those that
/// `config.json` lists. The admin's own settings come first.
pub fn criu_config() -> Result<PathBuf> {
    let admins = std::env::var_os(CRIU_CONFIG).and_then(|path| file::read(path, 1 << 20).ok());
    let text = [&admins.unwrap_or_default(), &b"\nexternal mnt[]\n"[..]].concat();
    let path = state::own_run_dir()
        .context("there is no place for CRIU's config")?
        .join(state::CRIU_CONFIG);
    file::replace(&path, &text, None)
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

impl Note {
    pub fn read(dir: &Path) -> Result<Self> {
        let path = dir.join(state::CHECKPOINT);
        ensure!(
            path.exists(),
            "the container asks for GPUs, but its checkpoint was not made through rungpu, so \
             nothing says which it had; start it anew"
        );
        json::read(path)
    }

    /// The GPUs that the container had, to be held as it asks.
    pub fn selection(&self, asked: &Selection, hold: Hold, host: &Host) -> Result<Selection> {
        const ORIGIN: &str = "the checkpoint";
        ensure!(
            self.driver == host.driver,
            "the checkpoint was made with the driver {}, and this host has {}; start the container \
             anew",
            self.driver,
            host.driver
        );
        for (uuid, minor) in &self.devices {
            ensure!(
                host.device(uuid).is_some_and(|device| device.gpu.minor.0 == *minor),
                "the checkpoint has {uuid} as {}, and this host does not; start the container anew",
                host.vendor.node(Minor(*minor))
            );
        }
        let uuids = Vec::from_iter(self.devices.iter().map(|(uuid, _)| uuid.as_str()));
        let was_counted = asked.number().is_some() && !uuids.is_empty();
        Ok(Selection {
            devices: DeviceList::parse(ORIGIN, &uuids)?,
            origin: ORIGIN,
            hold: Some(hold),
            count: was_counted.then_some(uuids.len()),
            ..asked.clone()
        })
    }
}
