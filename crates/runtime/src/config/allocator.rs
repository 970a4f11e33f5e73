//! The `[allocator]` table of the config.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Result;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::spelling::Written;
use super::{Config, Scheduler};
use crate::request::{DeviceList, Hold};
use crate::text::{self, Quoted};
use crate::typed::span;

const WARN_BEFORE: Duration = Duration::from_secs(30 * 60);

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Allocator {
    /// What allocates in our place.
    pub scheduler: Option<Scheduler>,
    /// The GPUs that a count may take.
    #[serde(deserialize_with = "pool")]
    pub pool: Pool,
    pub default_hold: Hold,
    pub allow_holds: Vec<Hold>,
    /// The longest wait while an engine is waiting for us.
    #[serde(deserialize_with = "super::timeout")]
    pub max_wait: Duration,
    /// Whether counts and exclusive requests stay off occupied GPUs. Without the key they do, except
    /// that on a host with one GPU only a request that waits does.
    pub avoid_busy: Option<bool>,
    /// Whether quotas also end processes that have no lease.
    pub limit_outside: bool,
    /// Whether a login can open only the GPUs that its user has leases on.
    pub fence: bool,
    /// Whether Docker's `--gpus N` is a count.
    pub engine_counts: bool,
    /// What `all` means where neither a count nor a hold is given.
    pub default_count: Option<NonZeroUsize>,
    /// The same where only the image asks for `all`. It can be 0.
    pub image_count: Option<usize>,
    pub require_owner: bool,
    /// Whether a container of Docker's is charged to the user whose client asked for it.
    pub find_owner: bool,
    pub order: Order,
    /// How long a job has between SIGTERM and SIGKILL.
    #[serde(deserialize_with = "super::timeout")]
    pub grace: Duration,
    /// How long before a limit a job is warned.
    #[serde(deserialize_with = "warn_before")]
    pub warn_before: Written,
    /// The command line that is told of each warning and ending.
    pub notify: Vec<String>,
    /// The admin's pool, where `pool` is a user's own.
    #[serde(skip)]
    pub system_pool: Option<DeviceList>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub gpus: DeviceList,
    /// The number in `pool = 6`, which may have been meant as a count.
    pub lone_number: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub enum Order {
    #[default]
    Arrival,
    /// First the waiter whose owner holds least.
    Fair,
}

impl TryFrom<String> for Order {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "arrival" => Ok(Self::Arrival),
            "fair" => Ok(Self::Fair),
            _ => Err(format!("the order is `arrival` or `fair`, not {}", Quoted(&text))),
        }
    }
}

impl Default for Allocator {
    fn default() -> Self {
        Self {
            scheduler: None,
            pool: Pool { gpus: DeviceList::All, lone_number: None },
            default_hold: Hold::Shared,
            allow_holds: Hold::ALL.into(),
            max_wait: Duration::from_secs(100),
            avoid_busy: None,
            limit_outside: false,
            fence: false,
            engine_counts: false,
            default_count: None,
            image_count: None,
            require_owner: false,
            find_owner: false,
            order: Order::Arrival,
            grace: Duration::from_secs(30),
            warn_before: Written::Span(WARN_BEFORE),
            notify: Vec::new(),
            system_pool: None,
        }
    }
}

impl Allocator {
    /// Puts the admin's settings beneath a user's own, which can only make them stricter. `is_set`
    /// says whether the admin's file has a key.
    pub(super) fn restrict(&mut self, system: Self, is_set: impl Fn(&str) -> bool) {
        // Every key is named, so that a new one cannot be forgotten here.
        let Self {
            scheduler,
            pool,
            default_hold,
            allow_holds,
            max_wait,
            avoid_busy,
            limit_outside,
            fence,
            engine_counts,
            default_count,
            image_count,
            require_owner,
            find_owner,
            order,
            grace,
            warn_before,
            notify,
            system_pool: _,
        } = system;
        self.scheduler = scheduler;
        self.system_pool = Some(pool.gpus);
        // No quota counts a monitor.
        if is_set("default-hold") || self.default_hold == Hold::Monitor {
            self.default_hold = default_hold;
        }
        self.allow_holds.retain(|hold| allow_holds.contains(hold));
        if is_set("max-wait") {
            let own = Some(self.max_wait).filter(|own| *own != Self::default().max_wait);
            self.max_wait = own.unwrap_or(Duration::MAX).min(max_wait);
        }
        // A user may turn it on. Only the admin turns it off.
        if self.avoid_busy != Some(true) {
            self.avoid_busy = avoid_busy;
        }
        self.limit_outside = limit_outside;
        self.fence = fence;
        self.engine_counts |= engine_counts;
        self.require_owner |= require_owner;
        self.default_count = self.default_count.into_iter().chain(default_count).min();
        let for_images = image_count.or(default_count.map(NonZeroUsize::get));
        if self.image_count.is_some() || image_count.is_some() {
            self.image_count = self.image_count.into_iter().chain(for_images).min();
        }
        self.find_owner = find_owner;
        self.order = order;
        self.grace = grace;
        self.warn_before = warn_before;
        self.notify = notify;
    }

    pub fn pools(&self) -> impl Iterator<Item = &DeviceList> {
        [&self.pool.gpus].into_iter().chain(&self.system_pool)
    }

    pub fn warn_before(&self) -> Duration {
        self.warn_before.span().unwrap_or(WARN_BEFORE)
    }
}

fn warn_before<'de, D: Deserializer<'de>>(from: D) -> Result<Written, D::Error> {
    Written::read(from, span::parse)
}

/// A list of indexes and names, or one string as `NVIDIA_VISIBLE_DEVICES` takes it.
fn pool<'de, D: Deserializer<'de>>(from: D) -> Result<Pool, D::Error> {
    let written = |value: &toml::Value| match value {
        toml::Value::String(text) => Ok(text.clone()),
        toml::Value::Integer(index) => Ok(index.to_string()),
        _ => Err(D::Error::custom("pool lists GPUs by index, UUID or bus id")),
    };
    let (list, lone_number) = match toml::Value::deserialize(from)? {
        toml::Value::Array(items) => {
            (items.iter().map(written).collect::<Result<Vec<_>, _>>()?.join(","), None)
        }
        single => {
            let text = written(&single)?;
            let lone_number = text::number(text.trim());
            (text, lone_number)
        }
    };
    let gpus = DeviceList::parse("pool", &text::items(&list)).map_err(D::Error::custom)?;
    Ok(Pool { gpus, lone_number })
}

impl Config {
    /// Drops the rules by which we would share the GPUs out, if a scheduler does that. A lab can
    /// then keep the config that it had for one server.
    pub(super) fn defer_to_scheduler(&mut self) {
        if self.allocator.scheduler.is_none() {
            return;
        }
        let own = std::mem::take(&mut self.allocator);
        self.allocator = Allocator {
            scheduler: own.scheduler,
            allow_holds: own.allow_holds,
            max_wait: own.max_wait,
            grace: own.grace,
            warn_before: own.warn_before,
            notify: own.notify,
            ..Allocator::default()
        };
        self.quota.clear();
        self.system_quota.clear();
    }
}
