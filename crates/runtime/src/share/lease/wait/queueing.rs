//! What a request does while its GPUs are not free: it joins the queue, says so, and sleeps.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rungpu_linux::clock;
use rungpu_linux::life::Life;
use rustix::process::{Pid, getppid};

use super::refusal;
use super::rivals::LedgerView;
use super::sleep::{self, Bell};
use super::view::View;
use crate::config::Order;
use crate::gpu::Device;
use crate::request::Token;
use crate::share::lease::ledger::notes::Note;
use crate::share::lease::ledger::{Draft, Entry, Ledger, Name, Record, restrictions};
use crate::share::lease::limits::Limiter;
use crate::share::lease::line_up::line_up;
use crate::share::lease::rules::{Cause, Claimant, Obstacle, Unit, Want};
use crate::text::{OneLine, Span};

/// How often the first waiter for some GPUs looks at the ledger, the host and the config, even if
/// nothing has woken it.
pub const LOOK_EVERY: Duration = Duration::from_secs(2);
/// One that is behind another waiter looks less often the longer the queue is, so that the work of
/// all of them together grows no faster than the queue.
const LOOK_PER_RECORD: Duration = Duration::from_millis(300);

/// A waiter further back than this gets no forecast, which takes reading all that are ahead.
const FORECAST_WITHIN: usize = 8;

/// A request's presence in the queue. Dropping it leaves the queue.
pub struct Queued {
    ledger: Ledger,
    /// The process that started us, if there is no point in waiting once that is gone.
    parent: Option<Pid>,
    tell: fn(&str),
    last_told: Option<News>,
    /// The name of its record, and what that says. It has none until it has had to wait.
    recorded: Option<(Name, Claimant)>,
    bell: Option<Bell>,
    was_rung: bool,
    /// The fingerprint of the ledger when we last rang for another waiter.
    last_rang_at: Option<u64>,
}

/// What a waiter's notice says, without the times in it, which change at every look.
#[derive(PartialEq)]
enum News {
    Obstacle { cause: Cause, in_the_way: BTreeSet<Token>, kept_from: Vec<Unit>, place: usize },
    Fault(String),
}

impl Queued {
    pub fn new(ledger: &Ledger, ends_with_parent: bool, tell: fn(&str)) -> Self {
        Self {
            ledger: ledger.clone(),
            parent: if ends_with_parent { getppid() } else { None },
            tell,
            last_told: None,
            recorded: None,
            bell: None,
            was_rung: false,
            last_rang_at: None,
        }
    }

    /// Joins the queue, or keeps the place and changes what it waits for.
    pub fn enter(&mut self, ledger_view: &LedgerView, want: &Want) -> Result<()> {
        let LedgerView { own, me, draft, constraints, .. } = *ledger_view;
        let is_current = |(name, then): &(Name, Claimant)| {
            name == own
                && then.units == me.units
                && then.stage == me.stage
                && then.max_gpus == me.max_gpus
        };
        if !self.ledger.is_writable() || self.recorded.as_ref().is_some_and(is_current) {
            return Ok(());
        }
        let mut record = Record::new(own.token, draft, want, &want.admitted(constraints));
        // A waiter lives as long as the process that waits, whatever it waits on behalf of.
        record.life = Life::ours()?;
        record.terms.container_pid = container_pid(draft);
        record.count = want.needed(constraints);
        record.since = clock::date_of(me.arrival.time);
        record.terms.began = me.arrival.time;
        record.terms.max_gpus = constraints.max_gpus;
        record.terms.kept_from =
            want.kept_from(constraints).iter().map(|device| device.uuid().into()).collect();
        if let Some((old, _)) = &self.recorded {
            self.ledger.rewrite(old, own, &record)?;
        } else {
            self.ledger.write(own, &record)?;
            self.bell = Bell::hang(own.token);
        }
        self.recorded = Some((own.clone(), me.clone()));
        Ok(())
    }

    pub fn leave(&mut self) {
        // The record goes first, so that those whom the bell wakes no longer find it.
        if let Some((name, _)) = self.recorded.take() {
            self.ledger.remove(&name);
        }
        self.bell = None;
    }

    /// Fails if `evict` has told us to leave the queue.
    pub fn ensure_not_dismissed(&self) -> Result<()> {
        if let Some((name, _)) = &self.recorded
            && let Some(reason) = Note::Reason(name.token).read(rustix::process::geteuid().as_raw())
        {
            bail!("gave up waiting for GPUs: {reason}");
        }
        Ok(())
    }

    /// Says what we wait for, whenever that has changed.
    pub fn tell(
        &mut self,
        ledger_view: &LedgerView,
        want: &Want,
        obstacle: &Obstacle,
        seen: &[Entry],
        view: View,
    ) {
        let LedgerView { me, constraints, .. } = *ledger_view;
        // The decision needed only some of the holders, and a person wants them all.
        let further = if obstacle.cause == Cause::Taken {
            ledger_view.further_holders(seen)
        } else {
            Vec::new()
        };
        let in_the_way = Vec::from_iter(further.iter().chain(in_the_way(obstacle, seen)));
        let ahead = ledger_view.ahead(seen);
        let place = ahead.len() + 1;
        let news = Some(News::Obstacle {
            cause: obstacle.cause,
            in_the_way: in_the_way.iter().map(|entry| entry.grant()).collect(),
            kept_from: want.kept_from(constraints).iter().map(Unit::of).collect(),
            place,
        });
        if news == self.last_told {
            return;
        }
        let mut line = refusal::notice(want, me, constraints, obstacle.cause, &in_the_way, place);
        // Nothing says when a process without a lease will end.
        if ahead.len() <= FORECAST_WITHIN
            && want.outside_holders().is_empty()
            && let Some(time) = forecast(&self.ledger, ledger_view, &ahead, view)
        {
            line += &format!("; the time limits of those ahead free them within {}", Span(time));
        }
        (self.tell)(&format!("rungpu: {}\n", OneLine(&line)));
        self.last_told = news;
    }

    /// Says once what is wrong with the host, and sleeps until the next look.
    pub fn sleep_through(
        &mut self,
        fault: &anyhow::Error,
        draft: &Draft,
        limit: Duration,
    ) -> Result<()> {
        let reason = format!("{fault:#}");
        let line = format!("rungpu: waiting for the driver: {}\n", OneLine(&reason));
        let news = Some(News::Fault(reason));
        if news != self.last_told {
            (self.tell)(&line);
            self.last_told = news;
        }
        let go_on = || self.ensure_is_still_wanted(draft).map(|()| true);
        sleep::sleep(&self.ledger, &[], self.bell.as_ref(), &[], limit.min(LOOK_EVERY), go_on)?;
        Ok(())
    }

    fn ensure_is_still_wanted(&self, draft: &Draft) -> Result<()> {
        let is_orphan = self.parent.is_some() && getppid() != self.parent;
        ensure!(!is_orphan, "gave up waiting for GPUs: the caller is gone");
        let has_ended = container_pid(draft).is_some() && !draft.life.goes_on();
        ensure!(!has_ended, "gave up waiting for GPUs: the container is gone");
        Ok(())
    }

    /// Sleeps until something may have changed, and for `limit` at most.
    pub fn sleep(
        &mut self,
        ledger_view: &LedgerView,
        want: &Want,
        obstacle: &Obstacle,
        seen: &[Entry],
        limit: Duration,
    ) -> Result<()> {
        let LedgerView { me, draft, .. } = *ledger_view;
        let in_the_way = in_the_way(obstacle, seen);
        let mut waiters = in_the_way.clone();
        waiters.retain(|entry| entry.is_waiting());
        let first = waiters.first().map(|entry| entry.token());

        // Nothing can change for us before a waiter has left that keeps all of our GPUs from us.
        if obstacle.cause == Cause::Taken {
            waiters.retain(|entry| ledger_view.claimant(entry).blocks_all_of(me));
        }
        // Our owner's own stays ahead of us however the owners are ranked. Sleeping on that one
        // leaves only the first of each owner to be woken when the ranks change.
        let owners_own = waiters.iter().rfind(|entry| entry.owner.key() == me.owner);
        if ledger_view.constraints.order == Order::Fair
            && owners_own.is_none()
            && let Some(first) = first
        {
            self.wake_first(ledger_view, first);
        }
        let slowly = |records: usize| {
            LOOK_EVERY.max(LOOK_PER_RECORD * u32::try_from(records).unwrap_or(u32::MAX))
        };
        let (watched, period) = match (owners_own, waiters.last()) {
            (Some(&ahead), _) => (vec![ahead], slowly(ledger_view.names.len())),
            (None, Some(&ahead)) if ledger_view.constraints.order == Order::Fair => {
                (vec![ahead], slowly(seen.len()))
            }
            (None, Some(&ahead)) => (vec![ahead], slowly(ledger_view.names.len())),
            (None, None) if obstacle.cause == Cause::ShutOut => {
                (Vec::new(), slowly(ledger_view.names.len()))
            }
            (None, None) => (in_the_way, LOOK_EVERY),
        };

        let container = container_pid(draft);
        let parent = self.parent.map(|pid| pid.as_raw_pid().unsigned_abs());
        let kept_from = want.kept_from(ledger_view.constraints);
        let go_on = || {
            self.ensure_is_still_wanted(draft)?;
            Ok(!has_opened(&kept_from, want))
        };
        let pids = Vec::from_iter(parent.into_iter().chain(container));
        let bell = self.bell.as_ref();
        self.was_rung =
            sleep::sleep(&self.ledger, &watched, bell, &pids, limit.min(period), go_on)?;
        Ok(())
    }

    /// When the ranks change, a waiter can move to the front without its knowing.
    fn wake_first(&mut self, ledger_view: &LedgerView, first: Token) {
        let ledger = ledger_view.fingerprint();
        // Two that disagree about the order must not ring for each other without end.
        let is_echo = self.was_rung && self.last_rang_at == Some(ledger);
        if !is_echo {
            sleep::wake(first);
            self.last_rang_at = Some(ledger);
        }
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.leave();
    }
}

/// Whether one of these GPUs now admits the request. This costs far less than a look at the ledger.
fn has_opened(kept_from: &[Device], want: &Want) -> bool {
    if kept_from.is_empty() {
        return false;
    }
    // The next look reports a fault.
    let Ok(restrictions) = restrictions::read() else { return false };
    kept_from.iter().any(|device| restrictions.admits(device, &want.owner, want.time))
}

/// By when we are served at the latest, where the limits of those ahead say so.
fn forecast(
    ledger: &Ledger,
    ledger_view: &LedgerView,
    ahead: &[&Name],
    view: View,
) -> Option<Duration> {
    let is_wanted = |name: &Name| {
        !name.is_waiting()
            || name.token == ledger_view.own.token
            || ahead.iter().any(|waiter| waiter.token == name.token)
    };
    // They are listed anew, since a holder that has just started changes its record's name.
    let entries = ledger.entries(is_wanted).ok()?;
    let limiter = Limiter::new(view.config, &ledger_view.constraints.restrictions);
    let queue = line_up(&limiter, &entries, view.host);
    queue.into_iter().find(|waiter| waiter.entry.token() == ledger_view.own.token)?.served_within
}

/// The entries that the obstacle names, in its order.
fn in_the_way<'a>(obstacle: &Obstacle, seen: &'a [Entry]) -> Vec<&'a Entry> {
    let place = |entry: &Entry| obstacle.in_the_way.iter().position(|it| *it == entry.grant());
    let mut entries = Vec::from_iter(seen.iter().filter(|entry| place(entry).is_some()));
    entries.sort_by_cached_key(|entry| place(entry));
    entries
}

/// `None` if the GPUs are for this very process.
fn container_pid(draft: &Draft) -> Option<u32> {
    draft.life.pid().filter(|pid| *pid != std::process::id())
}
