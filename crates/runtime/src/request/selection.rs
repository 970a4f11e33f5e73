//! Which GPUs are asked for, and how they are to be held.

use anyhow::Result;

use super::claim::Claim;
use super::devices::DeviceList;

#[derive(Clone, Debug)]
pub struct Selection {
    pub devices: DeviceList,
    /// Where `devices` came from, for messages.
    pub origin: &'static str,
    pub claim: Claim,
}

impl Selection {
    /// From a list on a command line. Without one, every GPU is a candidate.
    pub fn typed(origin: &'static str, list: Option<&str>, claim: Claim) -> Result<Self> {
        let devices = match list {
            Some(list) => DeviceList::typed(origin, list)?,
            None => DeviceList::All,
        };
        Ok(Self { devices, origin, claim })
    }
}
