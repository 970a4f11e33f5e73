//! What the driver has lately said of the GPUs that are about to be taken.
//!
//! Asking takes from a fifth of a second to several, so starts that come together share one answer
//! through a file in their user's run directory.

use std::collections::BTreeMap;
use std::time::Duration;

use rungpu_linux::clock::since_boot;
use rungpu_linux::file;
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::driver::Host;
use crate::gpu::{Device, Usage};
use crate::logging::TO_USER;
use crate::makes;
use crate::state;
use crate::state::json::{self, Format};

/// A GPU is granted only on an answer that is younger than this.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// A waiter goes by an older one for this long, and meanwhile sees its processes end.
const KEPT_FOR: Duration = Duration::from_secs(10);
/// Not knowing refuses nobody, so a hung driver delays a start by no more than this.
const DEADLINE: Duration = Duration::from_secs(10);

#[derive(Default, Deserialize, Serialize)]
pub struct Readings {
    by_uuid: BTreeMap<String, Reading>,
}

#[derive(Default, Deserialize, Serialize)]
struct Reading {
    /// When the driver answered or was given up on, on the boot clock.
    at: Duration,
    usage: Usage,
}

impl Format for Readings {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 4 << 20;
}

impl Readings {
    /// What the device was doing, and when.
    pub fn of(&self, device: &Device) -> Option<(&Usage, Duration)> {
        let reading = self.by_uuid.get(device.uuid()).filter(|it| it.is_younger_than(KEPT_FOR))?;
        Some((&reading.usage, reading.at))
    }

    pub fn is_fresh(&self, device: &Device) -> bool {
        self.by_uuid.get(device.uuid()).is_some_and(|it| it.is_younger_than(FRESH_FOR))
    }

    /// Gets a fresh answer for the `chosen` devices, and perhaps for all `candidates`.
    pub fn renew(
        &mut self,
        chosen: &[Device],
        candidates: &[Device],
        host: &Host,
        config: &Config,
    ) {
        let limit = config.nvml_timeout.min(DEADLINE);
        let path = state::own_run_dir().map(|dir| dir.join(state::READINGS));
        let _lock = path.as_ref().and_then(|path| {
            let lock = file::open_lock(&path.with_extension("lock")).ok()?;
            file::lock_within(&lock, limit + FRESH_FOR).ok()?.then_some(lock)
        });
        if let Some(shared) = path.as_ref().and_then(|path| json::read::<Self>(path).ok()) {
            let is_newer = |uuid: &String, theirs: &Reading| {
                self.by_uuid.get(uuid).is_none_or(|ours| ours.at < theirs.at)
            };
            let newer =
                Vec::from_iter(shared.by_uuid.into_iter().filter(|(uuid, it)| is_newer(uuid, it)));
            self.by_uuid.extend(newer);
        }
        self.by_uuid.retain(|_, reading| reading.is_younger_than(KEPT_FOR));
        if chosen.iter().all(|device| self.is_fresh(device)) {
            return;
        }

        // A cold GPU takes seconds to start, so at first only the chosen ones are asked about. If there
        // has just been a question, those were occupied or others are starting too.
        let has_just_been_asked = candidates.iter().any(|device| self.is_fresh(device));
        let devices = if has_just_been_asked { candidates } else { chosen };
        let uuids = Vec::from_iter(devices.iter().map(|device| device.uuid().to_owned()));
        match makes::usage(host, &uuids, limit) {
            Ok(usages) => {
                let at = since_boot();
                self.by_uuid.extend(
                    uuids.into_iter().zip(usages.into_iter().map(|usage| Reading { at, usage })),
                );
            }
            Err(error) => {
                log::warn!(target: TO_USER, "cannot tell whether others compute on the GPUs: {error:#}");
                // What is known already stays known.
                for device in candidates {
                    self.by_uuid.entry(device.uuid().into()).or_default().at = since_boot();
                }
            }
        }
        if let Some(path) = path
            && let Err(error) = json::write(path, self)
        {
            log::debug!("{error:#}");
        }
    }
}

impl Reading {
    fn is_younger_than(&self, age: Duration) -> bool {
        since_boot().checked_sub(self.at).is_some_and(|own| own < age)
    }
}
