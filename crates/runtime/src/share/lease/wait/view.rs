//! What a request knows beside the ledger.

use crate::config::Config;
use crate::driver::Host;

/// The host and the config as a request last saw them. Either can change while it waits.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub host: &'a Host,
    pub config: &'a Config,
}
