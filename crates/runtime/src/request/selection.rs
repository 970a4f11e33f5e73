//! Which GPUs are asked for, and how they are to be held.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::devices::DeviceList;
use super::environment::Environment;
use super::hold::{Hold, Wait};
use super::lease_key::LeaseKey;
use super::requirement::Requirement;
use super::token::Token;
use super::variables::{
    COUNT, HOLD, LEASE, MATCH, MEMORY, OWNER, TIME, WAIT, declared_owner, parse_count, parse_share,
    time_limit, variable,
};
use crate::gpu::Vendor;
use crate::typed::{Ambiguous, Size};

#[derive(Clone, Debug)]
pub struct Selection {
    pub devices: DeviceList,
    /// Where `devices` came from, for messages.
    pub origin: &'static str,
    pub count: Option<usize>,
    pub hold: Option<Hold>,
    pub wait: Option<Wait>,
    /// Which GPUs a count may take.
    pub matching: Option<Requirement>,
    /// The lease of a `rungpuctl run` to join.
    pub lease: Option<LeaseKey>,
    /// What it wants of each GPU, which others may then share.
    pub memory: Option<Size>,
    /// When its job is to be ended.
    pub time: Option<Duration>,
    /// The owner that it declares.
    pub owner: Option<String>,
    /// Why a new container is refused for how its variables are spelt. An existing one starts: a
    /// time like that sets no limit, and a condition means what it always did.
    pub ambiguities: Vec<String>,
}

impl Selection {
    /// These GPUs, to be held in the usual way.
    pub fn new(devices: DeviceList, origin: &'static str) -> Self {
        Self {
            devices,
            origin,
            count: None,
            hold: None,
            wait: None,
            matching: None,
            lease: None,
            memory: None,
            time: None,
            owner: None,
            ambiguities: Vec::new(),
        }
    }

    /// From a list on a command line. Without one, every GPU is a candidate.
    pub fn typed(origin: &'static str, list: Option<&str>) -> Result<Self> {
        let devices = match list {
            Some(list) => DeviceList::typed(origin, list)?,
            None => DeviceList::All,
        };
        Ok(Self::new(devices, origin))
    }

    /// These GPUs, to be held as the `RUNGPU_*` variables say.
    pub fn read(devices: DeviceList, origin: &'static str, env: &Environment) -> Result<Self> {
        let mut ambiguities = Vec::new();
        let matching = env.filled(MATCH).map(|text| Requirement::for_count(MATCH, text));
        let matching = matching.transpose()?;
        ambiguities.extend(matching.as_ref().and_then(Requirement::ambiguity));
        let time = match time_limit(env) {
            Err(error) if error.is::<Ambiguous>() => {
                ambiguities.push(format!("{error:#}"));
                None
            }
            time => time?,
        };
        // Everybody can read why a start has failed, so the secret is not quoted.
        let lease = env.filled(LEASE).map(str::parse).transpose();
        let selection = Self {
            devices,
            origin,
            count: variable(env, COUNT, parse_count)?,
            hold: variable(env, HOLD, str::parse)?,
            wait: variable(env, WAIT, str::parse)?,
            lease: lease.with_context(|| format!("{LEASE} cannot be read"))?,
            memory: variable(env, MEMORY, parse_share)?,
            owner: declared_owner(env)?,
            time,
            matching,
            ambiguities,
        };
        ensure!(
            selection.memory.is_none() || selection.hold.is_none_or(|hold| hold == Hold::Shared),
            "{MEMORY} asks for a share of a GPU, so {HOLD} can only be `shared`; drop one of them"
        );
        Ok(selection)
    }

    /// What the run of this key asked for. A key of the first release does not say.
    pub fn in_key(key: &LeaseKey) -> Result<Option<Self>> {
        let Some(env) = key.request() else { return Ok(None) };
        let devices = match key.vendor().and_then(|vendor| env.list(vendor.names().variable)) {
            Some(items) => DeviceList::parse(LEASE, &items)?,
            None => DeviceList::All,
        };
        let selection = Self::read(devices, LEASE, &env)?;
        // An image could otherwise make itself a monitor that computes.
        ensure!(selection.hold != Some(Hold::Monitor), "{LEASE} was not set by `rungpuctl run`");
        Ok(Some(selection))
    }

    /// The key to the lease of a run that has asked for this.
    pub fn to_key(&self, token: Token, secret: Token, vendor: Vendor, owner: &str) -> LeaseKey {
        let values = [
            (COUNT, self.count.map(|count| count.to_string())),
            (vendor.names().variable, Some(self.devices.to_string())),
            (HOLD, self.hold.map(|hold| hold.to_string())),
            (MEMORY, self.memory.map(|size| size.to_string())),
            (MATCH, self.matching.as_ref().map(ToString::to_string)),
            (TIME, self.time.map(|time| format!("{}s", time.as_secs()))),
            (OWNER, Some(owner.to_owned())),
        ];
        let variable = |(name, value): (&str, Option<String>)| Some(format!("{name}={}", value?));
        LeaseKey::new(token, secret, values.into_iter().filter_map(variable).collect())
    }

    /// How many GPUs are to be chosen. A share without a count is of one.
    pub fn number(&self) -> Option<usize> {
        self.count.or(self.memory.map(|_| 1))
    }

    /// Whether rungpu, rather than the list, says which GPUs these are.
    pub fn assigns(&self) -> bool {
        self.number().is_some() || self.lease.is_some()
    }

    /// Whether it says nothing of how the GPUs are to be shared.
    pub fn is_only_a_list(&self) -> bool {
        !self.assigns() && self.hold.is_none() && self.wait.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bare_seconds_of_an_earlier_release_are_still_its_time() {
        let request = vec!["RUNGPU_COUNT=1".into(), "RUNGPU_TIME=7200".into()];
        let key = LeaseKey::new(Token(1), Token(2), request);
        assert_eq!(Selection::in_key(&key).unwrap().unwrap().time.unwrap().as_secs(), 7200);
    }
}
