//! `rungpuctl evict`, `extend` and `enforce`.

use std::time::Duration;

use anyhow::Result;
use rungpu_linux::{clock, user};
use rungpu_runtime::config::{Config, Loaded};
use rungpu_runtime::text::{OneLine, Span};
use rungpu_runtime::typed::{owners, span};

use super::moment::in_local_time;
use super::parse_reason;
use crate::admin::ending::Enforcer;
use crate::admin::evict::{self, Eviction};
use crate::admin::extend::{self, Extended, MoreTime};
use crate::admin::{enforce, epilog};
use crate::cli::output::print;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true))]
pub struct Evict {
    /// The job's name or id in `rungpuctl status`, or the start of its container's id
    #[arg(group = "which")]
    holder: Option<String>,
    /// End all of this owner's jobs and waiters, or with a name only those of that name
    #[arg(long, value_name = "NAME", value_parser = owners::name, group = "which")]
    owner: Option<String>,
    /// End the job that this process belongs to, with or without a lease
    #[arg(long, group = "which", conflicts_with_all = ["holder", "owner", "job"])]
    pid: Option<u32>,
    /// End every job and waiter of that name
    #[arg(long, requires = "holder")]
    all: bool,
    /// End the containers of this Slurm job, if it has any. It is for Slurm's Epilog
    #[arg(long, value_name = "NUMBER", group = "which", conflicts_with_all = ["holder", "owner"])]
    job: Option<u32>,
    /// Why, for the owner and the history
    #[arg(long, value_name = "TEXT", value_parser = parse_reason)]
    reason: Option<String>,
    #[command(flatten)]
    how: Enforce,
}

#[derive(clap::Args)]
pub struct Enforce {
    /// Say what would be done, and do nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
pub struct Extend {
    /// The job's name or id in `rungpuctl status`, or the start of its container's id
    job: String,
    /// How long it may still run at least, counted from now, such as 8h. Root may give forever
    #[arg(long, value_name = "TIME", value_parser = span::limit_or_forever)]
    time: Duration,
    /// End it after that time even if it has more now. Only root may
    #[arg(long)]
    shorten: bool,
}

impl Enforce {
    fn enforcer<'a>(&self, loaded: &'a Loaded) -> Enforcer<'a> {
        Enforcer { loaded, is_dry_run: self.dry_run, tell: &print }
    }
}

pub fn evict(args: &Evict, loaded: &Loaded) -> Result<()> {
    if let Some(number) = args.job {
        return epilog::end_slurm_job(number, args.reason.as_deref(), &args.how.enforcer(loaded));
    }
    let eviction = Eviction {
        name: args.holder.as_deref(),
        pid: args.pid,
        owner: args.owner.as_deref(),
        takes_all: args.all || args.owner.is_some(),
        reason: args.reason.as_deref(),
    };
    evict::evict(&eviction, &args.how.enforcer(loaded))
}

pub fn enforce(args: &Enforce, loaded: &Loaded) -> Result<()> {
    enforce::enforce(&args.enforcer(loaded))
}

pub fn extend(args: &Extend, config: &Config) -> Result<()> {
    let asked = MoreTime { name: &args.job, time: args.time, may_shorten: args.shorten };
    let Extended { name, time_left, has_changed, idle_left } = extend::extend(&asked, config)?;
    let name = OneLine(&name);
    let when =
        |left| format!("{}, which is in {}", in_local_time(clock::date_in(left)), Span(left));
    let mut text = match time_left {
        Some(left) => format!("{name} may run until {}.\n", when(left)),
        None => format!("{name} has no time limit.\n"),
    };
    if !has_changed {
        text += "Nothing has changed in that, since it had that much time already.";
        text += if user::is_admin() { " To give it less, add --shorten.\n" } else { "\n" };
    }
    if let Some(left) = idle_left {
        text += &format!(
            "Its idle time starts anew. If its GPUs do no work, max-idle ends it on {}.\n",
            when(left)
        );
    }
    print(&text)
}
