//! A record as it is in its file, and the conversion of those that lack a job and a role.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rungpu_linux::clock;
use rungpu_linux::life::Life;
use rungpu_linux::tree::Node;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::record::Record;
use super::role::Role;
use crate::gpu::Vendor;
use crate::request::Token;
use crate::share::lease::owner::Owner;
use crate::state::json::{self, Format};

const MAX_DEVICES: usize = 1024;

impl Format for Record {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 64 << 10;
}

#[derive(Serialize)]
struct Written<'a> {
    version: u32,
    /// Version 1 requires it, and a waiter that runs on through an upgrade reads the new records.
    is_run: bool,
    #[serde(flatten)]
    record: &'a Record,
}

pub fn to_bytes(record: &Record) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(&Written { version: Record::VERSION, is_run: record.is_run(), record })
}

/// `token` is the one in the file's name. The record of a container without GPUs has none.
pub fn read(file: &Node, token: Option<Token>) -> Result<Record> {
    parse(&file.read(Record::MAX_SIZE)?, token)
}

fn parse(bytes: &[u8], token: Option<Token>) -> Result<Record> {
    let record: Record = json::parse(bytes).or_else(|error| {
        let earlier = serde_json::from_slice::<Value>(bytes)
            .ok()
            .filter(|it| it.is_object() && it.get("role").is_none());
        json::parse(convert(earlier.ok_or(error)?, token)?.to_string().as_bytes())
    })?;
    let devices = record.devices.len() + record.terms.kept_from.len();
    ensure!(record.units.len().max(devices) <= MAX_DEVICES, "it lists too many GPUs");
    Ok(record)
}

/// What the releases up to e169e71 stored in the place of a job and a role. The first had no terms.
#[derive(Deserialize)]
struct Earlier {
    since: u64,
    is_run: bool,
    life: Life,
    #[serde(default)]
    terms: EarlierTerms,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EarlierTerms {
    /// The token of the run that it had joined.
    joins: Option<Token>,
    divides_run: bool,
    /// Only where that was neither its own token nor `joins`.
    job: Option<Token>,
    job_is_run: bool,
    is_attached: bool,
}

fn convert(mut record: Value, token: Option<Token>) -> Result<Value> {
    let Earlier { since, is_run, life, terms } = Earlier::deserialize(&record)?;
    let role = match terms {
        _ if is_run => Role::Run,
        EarlierTerms { is_attached: true, job_is_run: true, .. } => Role::AttachedInRun,
        EarlierTerms { is_attached: true, .. } => Role::Attached,
        EarlierTerms { joins: Some(_), divides_run: true, .. } => Role::JoinedWithCount,
        EarlierTerms { joins: Some(_), .. } => Role::Joined,
        _ => Role::Container,
    };
    let job = terms.job.or(terms.joins).or(token).unwrap_or_else(|| Token::of_life(&life));
    let age = Duration::from_secs(clock::unix_time().saturating_sub(since));

    let fields = record.as_object_mut().context("it is not a record")?;
    fields.insert("job".into(), json!(job));
    fields.insert("role".into(), json!(role));
    let terms = fields.entry("terms").or_insert(json!({})).as_object_mut();
    let terms = terms.context("its terms are damaged")?;
    terms.retain(|_, value| !value.is_null());
    terms.entry("vendor").or_insert(json!(Vendor::of_unnamed()));
    terms.entry("owner").or_insert(json!(Owner::default()));
    terms.entry("waited").or_insert(json!(0));
    terms.entry("began").or_insert(json!(clock::since_boot().saturating_sub(age)));
    Ok(record)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const FIRST: &str = r#"{"version":1,"label":"train","id":"train","since":1798000000,
        "devices":["GPU-1","MIG-2"],"units":[{"minor":2,"mig":null},{"minor":0,"mig":[7,0]}],
        "count":2,"wants_all":false,"is_run":false,
        "life":{"boot":"b","pid_namespace":4026531836,"processes":[{"pid":7,"start":99}],
                "cgroup":{"path":"system.slice/a.scope","inode":5}}}"#;
    const OWN: Token = Token(1);
    const OTHER: Token = Token(2);

    fn with_terms(terms: Value) -> Record {
        let mut stored: Value = serde_json::from_str(FIRST).unwrap();
        stored["terms"] = terms;
        parse(stored.to_string().as_bytes(), Some(OWN)).unwrap()
    }

    #[test]
    fn a_record_without_terms_is_a_job_of_its_own_on_nvidias_gpus() {
        let record = parse(FIRST.as_bytes(), Some(OWN)).unwrap();
        assert_eq!((record.job, record.role), (OWN, Role::Container));
        assert_eq!(record.terms.vendor, Vendor::Nvidia);
        assert_eq!(record.devices, ["GPU-1", "MIG-2"]);
    }

    #[test]
    fn earlier_terms_become_a_job_and_a_role() {
        for (terms, job, role) in [
            (json!({"joins": null, "owner": null}), OWN, Role::Container),
            (json!({"joins": OTHER}), OTHER, Role::Joined),
            (json!({"joins": OTHER, "divides_run": true}), OTHER, Role::JoinedWithCount),
            (json!({"job": OTHER}), OTHER, Role::Container),
            (json!({"job": OTHER, "is_attached": true}), OTHER, Role::Attached),
            (
                json!({"job": OTHER, "is_attached": true, "job_is_run": true}),
                OTHER,
                Role::AttachedInRun,
            ),
        ] {
            let record = with_terms(terms.clone());
            assert_eq!((record.job, record.role), (job, role), "{terms}");
        }
    }

    #[test]
    fn a_converted_record_is_read_back_as_it_was_written() {
        let written = to_bytes(&with_terms(json!({"joins": OTHER, "share": 1024}))).unwrap();
        assert_eq!(to_bytes(&parse(&written, None).unwrap()).unwrap(), written);
    }

    #[test]
    fn the_loans_of_an_earlier_record_stay() {
        let record = with_terms(json!({"is_attached": true, "loans": {"GPU-1": ["a", "b"]}}));
        assert_eq!(record.terms.loans["GPU-1"], ["a", "b"]);
    }

    #[test]
    fn a_newer_record_is_not_converted() {
        let newer = FIRST.replace(r#""version":1"#, r#""version":2"#);
        let error = parse(newer.as_bytes(), Some(OWN)).err().unwrap();
        assert_eq!(error.to_string(), "a newer rungpu wrote it (version 2)");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_truncated_record_is_damaged(length in 0..FIRST.len()) {
            prop_assert!(parse(&FIRST.as_bytes()[..length], Some(OWN)).is_err());
        }
    }
}
