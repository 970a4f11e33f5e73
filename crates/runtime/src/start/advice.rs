//! What to tell someone who is refused. It is for the way in that they took, and never what they
//! have just done.

use std::time::Duration;

use anyhow::{Result, bail};

use super::{Resolved, Subject};
use crate::config::Config;
use crate::oci::engine::restarts;
use crate::request::{COUNT, Hold, OWNER};
use crate::share::lease::rules::Cause;
use crate::share::lease::wait::Refusal;
use crate::text::Span;

pub const QUEUE_OUTSIDE: &str = "`rungpuctl run --wait forever -- docker run -e RUNGPU_LEASE ...`";
const OPENS_GPUS_ANYWAY: &str = "the container can open GPUs anyway (through --privileged, a rule for its cgroup or a volume of /dev)";

impl Resolved {
    /// Whether its user gave the request as flags of ours, and not as a container's variables.
    fn is_by_flags(&self) -> bool {
        self.start.starting_container().is_none()
    }

    /// Adds to a refusal what its user can do about it. Any other error stays as it is.
    pub(super) fn with_advice(&self, error: anyhow::Error, config: &Config) -> anyhow::Error {
        let mut refusal = match error.downcast::<Refusal>() {
            Ok(refusal) => refusal,
            Err(other) => return other,
        };
        let is_by_flags = self.is_by_flags();
        let has_a_choice = self.host.devices().count() > 1;
        if refusal.wants_all && refusal.hold != Hold::Monitor && has_a_choice {
            refusal.advise(if is_by_flags {
                "it asks for all GPUs, so give --count 1 to get a free one"
            } else {
                "it asks for all GPUs, as CUDA images do, so set RUNGPU_COUNT=1 to get a free one"
            });
        }
        if !is_by_flags && let Some(run) = refusal.unused_run.clone() {
            refusal.advise(format!(
                "if {run} is the `rungpuctl run` that starts this container, give the container \
                 its GPUs with `-e RUNGPU_LEASE`"
            ));
        }
        if refusal.cause == Cause::TooLarge {
            refusal.advise("ask for fewer");
        } else if is_by_flags {
            refusal.advise(self.how_a_command_waits());
        } else {
            refusal.advise(self.how_a_container_waits(config));
        }
        if !is_by_flags && refusal.wants_all && refusal.hold == Hold::Shared {
            refusal.advise("if this container only watches the GPUs, set RUNGPU_HOLD=monitor");
        } else if let Some(other) = refusal.sharer_of_all.clone() {
            refusal.advise(format!(
                "if {other} only watches the GPUs, start it with RUNGPU_HOLD=monitor"
            ));
        }
        refusal.into()
    }

    /// How long it asked to wait, unless that is not at all.
    fn has_waited(&self) -> Option<Duration> {
        self.selection.wait.map(|wait| wait.0).filter(|wait| !wait.is_zero())
    }

    fn how_a_command_waits(&self) -> &'static str {
        match self.has_waited() {
            Some(_) => "give --wait a longer time, or `forever`",
            None => "set --wait to queue",
        }
    }

    fn how_a_container_waits(&self, config: &Config) -> String {
        // An engine keeps a container's variables from when it was created.
        if self.start.container().is_some_and(restarts::was_created_earlier) {
            return "start it again when `rungpuctl status` shows a free GPU".into();
        }
        let max_wait = config.allocator.max_wait;
        let is_capped = self.start.caller.waiting.is_capped;
        match self.has_waited() {
            Some(wait) if is_capped && wait >= max_wait => format!(
                "an engine cannot wait longer than {} (max-wait): queue with {QUEUE_OUTSIDE}",
                Span(max_wait)
            ),
            Some(_) if is_capped => format!("to wait for longer, queue with {QUEUE_OUTSIDE}"),
            Some(_) => "give RUNGPU_WAIT a longer time, or `forever`".into(),
            None if is_capped => format!(
                "queue with {QUEUE_OUTSIDE}, or set RUNGPU_WAIT to wait silently for up to {}",
                Span(max_wait)
            ),
            None => "set RUNGPU_WAIT to queue".into(),
        }
    }

    pub(super) fn refuse_unknown_owner(&self) -> Result<()> {
        let advice = if matches!(self.start.subject, Subject::Running(..)) {
            "name the container's owner with --owner NAME".into()
        } else if self.is_by_flags() {
            format!("set {OWNER}=NAME, or run this under your own account")
        } else if self.start.config.allocator.find_owner {
            format!(
                "rungpu could not tell who made it, as happens with `docker create`, and when two \
                 people start the same thing at once; make it anew with `-e {OWNER}=$USER`"
            )
        } else {
            format!(
                "set {OWNER}=NAME or add the label rungpu.owner=NAME; under `rungpuctl run`, pass \
                 its lease on with `-e RUNGPU_LEASE`"
            )
        };
        bail!(
            "this host wants to know whose job this is (require-owner in rungpu's config); {advice}"
        )
    }

    /// For a count that could not be kept to. It names where the count came from.
    pub(super) fn refuse_count(&self) -> Result<()> {
        let own = &self.start.request.selection;
        if own.count.is_some() {
            refuse_own_count()
        } else if own.memory.is_some() {
            bail!(
                "RUNGPU_MEMORY cannot be honoured, since {OPENS_GPUS_ANYWAY}; drop one or the other"
            )
        } else if self.has_default_count {
            bail!(
                "this host turns `all` into a count (default-count in rungpu's config), but \
                 {OPENS_GPUS_ANYWAY}; drop that, or take all GPUs with RUNGPU_HOLD=exclusive"
            )
        } else {
            bail!(
                "this host takes `--gpus N` for any N free GPUs, but {OPENS_GPUS_ANYWAY}; drop \
                 that, or name the GPUs, as in `--gpus device=0`"
            )
        }
    }
}

pub fn refuse_own_count() -> Result<()> {
    bail!("{COUNT} cannot be honoured, since {OPENS_GPUS_ANYWAY}; drop one or the other")
}
