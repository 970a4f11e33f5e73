//! `rungpu-hook`: puts the driver and the GPUs into a container that has been created.

use std::io::{self, IsTerminal};

use super::output::print;
use anyhow::{Result, bail, ensure};

use crate::config::Loaded;
use crate::installation::{CDI_FLAG, GRANT_FLAG, TIDY_FLAG};
use crate::oci::grant::Grant;
use crate::oci::state::State;
use crate::request::Reading;
use crate::share::lease::ledger::Ledger;
use crate::start::hook;
use crate::{fence, logging};

const USAGE: &str = "\
Gives a created container the GPUs that its environment asks for.

Usage: rungpu-hook prestart < STATE
       rungpu-hook poststop [--tidy < STATE]

Make it a prestart or createRuntime hook in config.json, or run it by hand:

    runc create ID && runc state ID | rungpu-hook prestart && runc start ID

poststop is optional. It removes the records of leases that have ended. With --tidy it
removes the mount points and links of the driver from the container's root instead.
";

pub fn main() -> Result<()> {
    let args: Vec<String> =
        std::env::args_os().skip(1).map(|arg| arg.to_string_lossy().into_owned()).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    if let ["prestart", GRANT_FLAG, record] = args.as_slice() {
        // The record says where the runtime logs. If it is damaged, that error needs a log too.
        let grant = Grant::parse(record);
        logging::init(grant.as_ref().map(|grant| grant.log.clone()).unwrap_or_default(), true);
        let grant = grant?;
        return hook::after_shim(&read_state()?, &grant);
    }
    logging::init(logging::Options::default(), true);
    match args.as_slice() {
        ["prestart"] => prestart(&Loaded::read(), Reading::Plain),
        ["prestart", CDI_FLAG, overrides @ ..] => {
            prestart(&Loaded::read().with_overrides(overrides)?, Reading::Cdi)
        }
        ["poststop"] => {
            poststop();
            Ok(())
        }
        ["poststop", TIDY_FLAG] => hook::tidy(&read_state()?),
        ["--help" | "-h"] => print(USAGE),
        ["--version" | "-V"] => print(concat!("rungpu-hook ", env!("CARGO_PKG_VERSION"), "\n")),
        _ => bail!(
            "rungpu-hook was called with {args:?}; in config.json, give it \"args\": \
             [\"rungpu-hook\", \"prestart\"] (see --help)"
        ),
    }
}

fn read_state() -> Result<State> {
    let advice = "pipe the container's state in: `runc state ID | rungpu-hook prestart`";
    ensure!(!io::stdin().is_terminal(), advice);
    State::read(io::stdin().lock())
}

pub fn prestart(loaded: &Loaded, reading: Reading) -> Result<()> {
    hook::alone(&read_state()?, reading, loaded)
}

/// Leases end by themselves. This only removes their files sooner, and so never fails.
fn poststop() {
    let _ = Ledger::open().and_then(|ledger| ledger.everyone());
    fence::note_ended_lease();
}
