//! Checkpoints of containers that have GPUs.
//!
//! CRIU saves the container's `/dev` and our mounts, so the container can come back only to the
//! same GPUs and the same driver. `rungpu.json` in the checkpoint's directory says which those are.
//! What is in the GPUs' memory is the business of CRIU's CUDA plugin.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::Resolved;
use crate::config::Loaded;
use crate::driver::{Host, Refresh};
use crate::lease::served;
use crate::linux::{file, user};
use crate::request::DeviceList;
use crate::select;
use crate::version::Version;

/// The format of [`Note`]. A new field has a default; any other change needs a new version.
const VERSION: u32 = 1;
const NAME: &str = "rungpu.json";
/// CRIU reads this variable, and runtimes pass it on.
pub const CRIU_CONFIG: &str = "CRIU_CONFIG_FILE";

#[derive(Deserialize, Serialize)]
pub struct Note {
    version: u32,
    driver: Version,
    /// Each GPU's UUID, and the minor of the node that the container has for it.
    devices: Vec<(String, u32)>,
}

/// Leaves the note if the container is one of ours, and says whether it is.
pub fn note(id: &str, dir: &Path, loaded: &Loaded) -> Result<bool> {
    let all = served::all().unwrap_or_default();
    let Some(served) = all.iter().find(|served| served.record.id.as_deref() == Some(id)) else {
        return Ok(false);
    };
    let host = Host::load(loaded.strict()?, Refresh::Never)?;
    let devices = select::by_uuids(&served.devices(), &host)?;
    let devices = devices.iter().map(|device| (device.uuid().into(), device.gpu.minor.0)).collect();
    let note = Note { version: VERSION, driver: host.driver.clone(), devices };
    file::save(&dir.join(NAME), &serde_json::to_vec(&note)?)
        .with_context(|| format!("cannot write to {}", dir.display()))?;
    Ok(true)
}

/// A config for CRIU under which it takes the driver's mounts from the host, as it does those that
/// `config.json` lists. The admin's own settings come first.
pub fn criu_config() -> Result<PathBuf> {
    let admins = std::env::var_os(CRIU_CONFIG).and_then(|path| file::read(path, 1 << 20).ok());
    let text = [&admins.unwrap_or_default(), &b"\nexternal mnt[]\n"[..]].concat();
    let path = user::run_dir().context("there is no place for CRIU's config")?.join("criu.conf");
    file::replace(&path, &text, None)
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

impl Note {
    pub fn read(dir: &Path) -> Result<Option<Self>> {
        let path = dir.join(NAME);
        let read = || {
            let note: Self = serde_json::from_slice(&file::read(&path, 1 << 20)?)?;
            ensure!(note.version == VERSION, "a newer rungpu wrote it (version {})", note.version);
            Ok(note)
        };
        let note = path.exists().then(read).transpose();
        note.with_context(|| format!("cannot read {}", path.display()))
    }

    /// Turns the container's request into one for the GPUs that it had.
    pub fn pin(&self, Resolved { requested, host, run, .. }: &mut Resolved) -> Result<()> {
        const ANEW: &str = "start the container anew";
        let (then, now) = (&self.driver, &host.driver);
        if then != now {
            bail!(
                "the checkpoint was made with the driver {then}, and this host has {now}; {ANEW}"
            );
        }
        for (uuid, minor) in &self.devices {
            ensure!(
                host.device(uuid).is_some_and(|device| device.gpu.minor.0 == *minor),
                "the checkpoint has {uuid} as /dev/nvidia{minor}, and this host does not; {ANEW}"
            );
        }
        let uuids = Vec::from_iter(self.devices.iter().map(|(uuid, _)| uuid.as_str()));
        let (request, allocator) = (&mut requested.request, &requested.config.allocator);
        request.claim.hold = Some(allocator.hold_for(request)?).filter(|_| run.is_none());
        request.claim.count =
            request.claim.number().and((!uuids.is_empty()).then_some(uuids.len()));
        request.origin = "the checkpoint";
        request.devices = DeviceList::parse(request.origin, &uuids)?;
        Ok(())
    }
}
