//! What in the config may not mean what its writer thought.

use rungpu_linux::user::{self, Lookup};
use rungpu_runtime::config::{Config, Loaded, Quota, Written};
use rungpu_runtime::text::{self, Quoted};

use super::checks::edit;
use super::findings::Check;

pub fn check(mut check: Check, loaded: &Loaded) {
    let Some(path) = &loaded.path else { return };
    let config = loaded.lenient();
    let warn_before = &config.allocator.warn_before;
    if let Some(message) = ambiguity(warn_before, "warn-before", "jobs are warned 30 minutes ahead")
    {
        check.error(message, edit(path));
    }
    if let Some(log) = config.relative_debug_log() {
        let message = format!(
            "debug-log = {log:?} is not an absolute path, so no log is written; write one such as \
             \"/var/log/rungpu.log\""
        );
        check.warning(message, edit(path));
    }
    if let Some(number @ 1..) = config.allocator.pool.lone_number {
        let message = format!(
            "pool = {number} is one GPU, the one with that index; write `pool = [{number}]` if you \
             mean that, or `pool = \"0-{}\"` for the first {number}",
            number - 1
        );
        check.warning(message, edit(path));
    }
    for quota in &config.quota {
        for (key, limit) in [("max-time", &quota.max_time), ("max-idle", &quota.max_idle)] {
            if let Some(message) =
                limit.as_ref().and_then(|it| ambiguity(it, key, "it ends no job"))
            {
                check.error(message, edit(path));
            }
        }
        for message in quota.owners.items().filter_map(nobody) {
            check.warning(message, edit(path));
        }
    }
}

/// `outcome` says what happens instead.
fn ambiguity(written: &Written, key: &str, outcome: &str) -> Option<String> {
    let Written::Ambiguous(text) = written else { return None };
    let choices = match text.strip_suffix('M').and_then(|it| text::number::<u32>(it.trim())) {
        Some(number) => {
            let days = u64::from(number) * 30;
            format!("`{key} = \"{number}m\"` for minutes, or `{key} = \"{days}d\"` for months")
        }
        None if text.ends_with('M') => "m for minutes, or the number of days".into(),
        None => {
            format!("`{key} = \"{text}h\"` for hours, or with m or s for minutes or seconds")
        }
    };
    Some(format!("{key} = {text} is ambiguous, so {outcome}; write {choices}"))
}

/// Why an item of `owners` matches nobody, if that is so.
fn nobody(item: &str) -> Option<String> {
    if let Some(group) = item.strip_prefix('@') {
        let is_missing = user::look_up_group(group) != Lookup::Found;
        return is_missing
            .then(|| format!("a quota names the group {group}, which this host does not have"));
    }
    if ["*", "unknown"].contains(&item) || user::look_up_user(item) == Lookup::Found {
        return None;
    }
    let advice = if item.contains([',', ' ']) {
        "put each name between quotes of its own, as in [\"alice\", \"bob\"]".into()
    } else if ["all", "any", "default", "everybody", "everyone"].contains(&&*item.to_lowercase()) {
        "write \"*\" for everybody".into()
    } else if user::look_up_group(item.trim_start_matches('%')) == Lookup::Found {
        format!("write \"@{}\" for the group", item.trim_start_matches('%'))
    } else {
        "that is in order only if containers declare this name in RUNGPU_OWNER".into()
    };
    Some(format!("the owner {} of a quota matches nobody on this host; {advice}", Quoted(item)))
}

/// What is likely a mistake in the order or the keys of the tables, each as a sentence.
pub fn quota_pitfalls(config: &Config) -> Vec<String> {
    let mut pitfalls = Vec::new();
    for (index, quota) in config.quota.iter().enumerate() {
        let (earlier, later) = config.quota.split_at(index);
        for owner in quota.owners.items() {
            if let Some(first) = earlier.iter().find(|first| first.owners.include(owner)) {
                pitfalls.push(format!(
                    "the [[quota]] for {owner} never applies, since the one for {} comes before \
                         it and the first that matches counts; move it up",
                    first.owners
                ));
            } else if let Some(general) = later.iter().skip(1).find(|it| it.owners.include(owner)) {
                pitfalls.extend(lost_limits(quota, owner, general));
            }
        }
    }
    pitfalls
}

/// Tables do not inherit, so `owner` lacks each limit that only the `general` one has.
fn lost_limits(quota: &Quota, owner: &str, general: &Quota) -> Option<String> {
    // A table without any limit is there to exempt its owners.
    if quota.max_gpus.is_none() && quota.max_time.is_none() && quota.max_idle.is_none() {
        return None;
    }
    let mut lost = Vec::new();
    for (is_lost, what) in [
        (quota.max_gpus.is_none() && general.max_gpus.is_some(), "limit on GPUs (max-gpus)"),
        (quota.max_time.is_none() && general.max_time.is_some(), "time limit (max-time)"),
        (quota.max_idle.is_none() && general.max_idle.is_some(), "idle limit (max-idle)"),
    ] {
        if is_lost {
            lost.push(what);
        }
    }
    (!lost.is_empty()).then(|| {
        format!(
            "{owner} has no {}, since a [[quota]] takes nothing from the one for {}; repeat \
                 the keys that are to apply",
            lost.join(" and no "),
            general.owners
        )
    })
}
