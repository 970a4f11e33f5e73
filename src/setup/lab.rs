//! The config of a lab's shared server, and what it means for the jobs that are running.

use std::fmt;
use std::iter::once;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rungpu_runtime::config::{self, Config, Loaded, in_gpus};
use rungpu_runtime::makes;
use rungpu_runtime::oci::bundle::Bundle;
use rungpu_runtime::request::{HOLD, Hold};
use rungpu_runtime::share::lease::job::{self, Job};
use rungpu_runtime::share::lease::ledger::Ledger;
use rungpu_runtime::text::{OneLine, Span, plural};
use toml_edit::{DocumentMut, Item};

use crate::engine::saved::{self, Change, Saved};

const LAB: &str = include_str!("../../configs/lab.toml");

pub struct NewConfig {
    path: PathBuf,
    /// Where the file that is there now is kept, with its comments.
    copy: Option<PathBuf>,
    changes: Vec<Change>,
    config: Config,
    /// Whether the host has no quotas of its own, and so gets a lab's.
    brings_quotas: bool,
    /// Those of `[allocator]` that the old file lacks.
    new_keys: Vec<String>,
}

impl NewConfig {
    /// `None` if the config has a value for each of a lab's keys already.
    pub fn unless_there(loaded: &Loaded) -> Result<Option<Self>> {
        let now = loaded.strict()?;
        ensure!(
            now.allocator.scheduler.is_none(),
            "a scheduler gives out this host's GPUs (scheduler in rungpu's config), so a lab's quotas \
             would have no effect; leave --lab out"
        );
        ensure!(
            now.allocator.allow_holds.contains(&Hold::Exclusive),
            "a lab's jobs hold their GPUs exclusively, which allow-holds in rungpu's config forbids; \
             add \"exclusive\" there, or leave --lab out"
        );
        let path = loaded.path.clone().unwrap_or(config::SYSTEM_PATH.into());
        let old = Saved::read(&path)?;
        let text = with_settings_of(old.text()).with_context(|| old.left_alone())?;
        let config = config::parse(&text).with_context(|| old.left_alone())?;
        if config == config::parse(old.text()).with_context(|| old.left_alone())? {
            return Ok(None);
        }
        let brings_quotas = now.quota.is_empty();
        let old_keys = allocator_keys(old.text())?;
        let mut new_keys = allocator_keys(LAB)?;
        new_keys.retain(|key| !old_keys.contains(key));

        let numbered = (2..).map(|number| format!("toml.before-lab.{number}"));
        let mut copies =
            once("toml.before-lab".into()).chain(numbered).map(|it| path.with_extension(it));
        let copy = copies.find(|copy| !copy.exists()).filter(|_| !old.text().is_empty());
        let mut changes = Vec::new();
        if let Some(copy) = &copy {
            changes.extend(Saved::read(copy)?.change_to(old.text(), true));
        }
        changes.extend(old.change_to(&text, true));
        Ok(Some(Self { path, copy, changes, config, brings_quotas, new_keys }))
    }

    pub fn install(&self) -> Result<()> {
        saved::apply(&self.changes)
    }

    /// A sentence for each job that is running.
    pub fn effects(&self) -> Result<Vec<String>> {
        let entries = Ledger::open_to_read()?.everyone()?;
        let jobs = job::jobs(entries.iter().filter(|it| !it.is_waiting() && !it.is_monitor()));
        Ok(jobs.iter().map(|job| self.effect_on(job)).collect())
    }

    /// What becomes of containers that exist already, if they are started again.
    pub fn effects_on_restarts(&self) -> Vec<String> {
        let settings = &self.config.allocator;
        let gpus = |count: usize| match count {
            0 => "no GPU".into(),
            _ => format!("{count} GPU{}", plural(count)),
        };
        let mut effects = Vec::new();
        if settings.default_hold != Hold::Shared {
            effects.push("It shares no GPU, so it may be refused, or keep others out.".into());
        }
        if let Some(count) = settings.default_count {
            effects.push(format!("`--gpus all` gives it {}.", gpus(count.get())));
        }
        if let Some(count) = settings.image_count {
            let variable = makes::first(&self.config).names().variable;
            effects.push(format!("{variable}=all without `--gpus` gives it {}.", gpus(count)));
        }
        effects
    }

    fn effect_on(&self, job: &Job) -> String {
        let fate = if self.brings_quotas {
            self.effect_of_quota_on(job)
        } else {
            "under the quota that it has now.".into()
        };
        let restart = if self.would_stop_sharing(job) {
            " After its next restart it shares no GPU."
        } else {
            ""
        };
        let owner = &job.owner().name;
        OneLine(&format!("{} of {owner} goes on, {fate}{restart}", job.label())).to_string()
    }

    fn effect_of_quota_on(&self, job: &Job) -> String {
        let allowance = job.main().allowance(&self.config);
        let mut limits = Vec::new();
        limits.extend(allowance.time.map(|time| format!("{} from now", Span(time))));
        limits
            .extend(allowance.idle.map(|idle| format!("once it has been idle for {}", Span(idle))));
        let mut effect = if limits.is_empty() {
            "and no quota will end it.".into()
        } else {
            format!("but its quota ends it {}, after a warning.", limits.join(", or "))
        };
        if let Some(gpus) = job.owner().allowance(&self.config).gpus {
            let owner = &job.owner().name;
            effect +=
                &format!(" Its GPUs count toward the {} that {owner} may have.", in_gpus(gpus));
        }
        effect
    }

    /// Whether it is a container that shares GPUs only because that has been the default.
    fn would_stop_sharing(&self, job: &Job) -> bool {
        let lease = job.main();
        let Some(record) = lease.record().filter(|_| lease.is_container()) else { return false };
        let names_its_hold = || {
            let origin = record.terms.origin.as_ref()?;
            let container = Bundle::open(&origin.bundle, &origin.spec).ok()?.container("").ok()?;
            container.env.filled(HOLD).map(drop)
        };
        lease.hold() == Hold::Shared
            && record.terms.share.is_none()
            && self.config.allocator.default_hold != Hold::Shared
            && names_its_hold().is_none()
    }
}

/// `lab.toml`, in which whatever the old file sets has its way.
fn with_settings_of(old: &str) -> Result<String> {
    let mut new: DocumentMut = LAB.parse()?;
    for (name, item) in old.parse::<DocumentMut>()?.iter() {
        let Some(table) = item.as_table_like() else {
            new.insert(name, without_comments(item));
            continue;
        };
        for (key, item) in table.iter() {
            let section = new.entry(name).or_insert(toml_edit::table()).as_table_mut();
            // Unlike `insert`, this keeps the comment above the key.
            *section.context("it is not a table")?.entry(key).or_insert(Item::None) =
                without_comments(item);
        }
    }
    // Taking the `#` from such a line would set its key twice.
    let is_set = |line: &str| {
        let key =
            line.strip_prefix('#').and_then(|line| line.split_once(" = ")).map(|(key, _)| key);
        key.is_some_and(|key| new.get("allocator").is_some_and(|table| table.get(key).is_some()))
    };
    Ok(new.to_string().split_inclusive('\n').filter(|line| !is_set(line)).collect())
}

fn allocator_keys(text: &str) -> Result<Vec<String>> {
    let file: DocumentMut = text.parse()?;
    let table = file.get("allocator").and_then(Item::as_table_like);
    Ok(table.iter().flat_map(|table| table.iter()).map(|(key, _)| key.into()).collect())
}

fn without_comments(item: &Item) -> Item {
    item.as_value().map_or_else(|| item.clone(), |value| value.clone().decorated(" ", "").into())
}

impl fmt::Display for NewConfig {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut settings = self.new_keys.clone();
        if self.brings_quotas {
            settings.insert(0, "quotas".into());
        }
        write!(f, "Put a lab's settings into {}: {}.", self.path.display(), settings.join(", "))?;
        match &self.copy {
            Some(copy) => {
                write!(f, " Your settings stay, and the old file is kept as {}.", copy.display())
            }
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_files_settings_have_their_way_and_the_comments_of_lab_toml_stay() {
        let old = "driver-root = '/run/driver' # ours\r\npolicy.accept-volume-mounts = true\r\n\
                   [search]\r\n[allocator]\r\norder = 'arrival'\r\npool = [0, 1]\r\n";
        let text = with_settings_of(old).unwrap();
        let [old, lab, new] = [old, LAB, &text].map(|text| config::parse(text).unwrap());
        assert_eq!((&new.driver_root, &new.policy), (&old.driver_root, &old.policy));
        assert_eq!(Vec::from_iter(new.allocator.pools()), Vec::from_iter(old.allocator.pools()));
        assert!(new.allocator.order == old.allocator.order && new.allocator.find_owner);
        assert_eq!(new.quota, lab.quota);
        for own in ["[[quota]]\nowners = ['*']\nmax-gpus = 3", "quota = [{owners = ['ann']}]"] {
            let new = config::parse(&with_settings_of(own).unwrap()).unwrap();
            assert_eq!(new.quota, config::parse(own).unwrap().quota);
            assert_eq!(new.allocator, lab.allocator);
        }
        assert!(!with_settings_of("allocator.fence = false").unwrap().contains("#fence"));
        assert!(LAB.lines().filter(|it| it.starts_with('#')).all(|comment| text.contains(comment)));
    }
}
