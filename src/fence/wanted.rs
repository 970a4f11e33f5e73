//! Whether the admin wants the fence. Root remembers that, so that a mistake in the config takes the
//! fence down neither at once nor at the next boot.

use std::fs;
use std::io::ErrorKind;

use anyhow::{Context, Result};
use rungpu_runtime::state::json::{self, Format};
use rungpu_runtime::state::{LAST_FENCE, Lock};
use serde::{Deserialize, Serialize};

/// The fence as the last sound config had it.
#[derive(Deserialize, PartialEq, Serialize)]
pub struct Wanted {
    /// The UUIDs of the devices that it leaves open to all.
    pub unfenced: Vec<String>,
}

impl Format for Wanted {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 1 << 20;
}

pub fn remembered() -> Option<Wanted> {
    json::read(LAST_FENCE).ok()
}

pub fn remember(wanted: Option<&Wanted>) -> Result<()> {
    if remembered().as_ref() == wanted {
        return Ok(());
    }
    let _lock = Lock::Lasting.take()?;
    match wanted {
        Some(wanted) => json::write(LAST_FENCE, wanted),
        None => match fs::remove_file(LAST_FENCE) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {LAST_FENCE}")),
        },
    }
}
