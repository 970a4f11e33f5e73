//! What a job's owner is told of a limit.

use rungpu_runtime::share::lease::job::Job;
use rungpu_runtime::share::lease::limits::{Limit, Outcome, Source};
use rungpu_runtime::text::{Span, shell_word};

/// Why the job is ended, or loses GPUs.
pub fn reached(limit: &Limit) -> String {
    let verb = if limit.outcome == Outcome::End { "run" } else { "had its GPUs" };
    let used = Span(limit.used);
    match &limit.source {
        Source::Booking { owner } => format!("its GPU is booked for {owner} from now on"),
        Source::Root => format!("it has {verb} for {used}, and the time that root gave it is over"),
        Source::Asked | Source::MaxTime => {
            format!("it has {verb} for {used}, and its time limit is {}", Span(limit.allowed))
        }
        Source::MaxIdle => approaching(limit),
    }
}

/// Why it will be.
pub fn approaching(limit: &Limit) -> String {
    let allowed = Span(limit.allowed);
    match &limit.source {
        Source::Asked | Source::MaxTime => format!("its time limit is {allowed}"),
        Source::MaxIdle => {
            format!("its GPUs have been idle for {}, and max-idle is {allowed}", Span(limit.used))
        }
        Source::Root => "the time that root gave it runs out".into(),
        Source::Booking { owner } => format!("its GPU is booked for {owner} from then on"),
    }
}

/// What the owner can do about it.
pub fn advice(job: &Job, limit: &Limit) -> String {
    let extend = format!("`rungpuctl extend {} --time 8h`", shell_word(job.label()));
    match &limit.source {
        Source::Asked if job.owner().is_a_user() => format!("{extend} gives it more time"),
        Source::Asked | Source::MaxTime | Source::Root => format!("your admin can run {extend}"),
        Source::MaxIdle => "any work on them starts that time anew".into(),
        Source::Booking { .. } => "save your work".into(),
    }
}

/// What becomes of the job, after "will".
pub fn fate(limit: &Limit) -> &'static str {
    if limit.outcome == Outcome::End { "be ended" } else { "lose attached GPUs" }
}

/// For a listing that has no column for the hold.
pub fn job_name(label: &str, is_outside: bool) -> String {
    if is_outside { format!("{label} (no lease)") } else { label.into() }
}
