//! Telling a job of its fate, in the places where its owner looks.

use rungpu_linux::terminal;
use rungpu_linux::{processes, stderr};
use rungpu_runtime::share::lease::job::Job;
use rungpu_runtime::share::lease::ledger::Entry;
use rungpu_runtime::share::lease::ledger::ended::{End, Ending};
use rungpu_runtime::share::lease::ledger::notes::Note;
use rungpu_runtime::text::{self, OneLine};

/// Writes a line to the stderr of the containers that have these leases, so that `docker logs` has
/// it. Any process can stand in a member's record, so only root's count.
pub fn tell_containers<'a>(leases: impl Iterator<Item = &'a Entry>, sentence: &str) {
    let line = format!("rungpu: {}\n", OneLine(sentence));
    let containers = leases.filter(|it| it.uid == 0 && it.is_container() && !it.is_waiting());
    let mut firsts = Vec::from_iter(
        containers.filter_map(|lease| lease.record()?.life.living().into_iter().next()),
    );
    firsts.sort_unstable();
    firsts.dedup();
    for process in firsts {
        if let Err(error) = stderr::write(process, &line) {
            log::debug!("cannot write to the stderr of process {}: {error:#}", process.0);
        }
    }
}

/// Writes a line to the first terminal that one of these processes has.
pub fn tell_terminal(processes: &[(u32, u64)], sentence: &str) {
    let line = format!("rungpu: {}", OneLine(sentence));
    for process in processes {
        match terminal::write(*process, &line) {
            Ok(()) => return,
            Err(error) => {
                log::debug!("cannot write to the terminal of process {}: {error:#}", process.0)
            }
        }
    }
}

/// Writes a line to where the job's owner may be looking.
fn tell(job: &Job, sentence: &str) {
    if job.is_outside() {
        let processes = Vec::from_iter(job.records().flat_map(|record| record.life.living()));
        tell_terminal(&processes, &format!("{}: {sentence}", job.label()));
    } else {
        tell_containers(job.leases(), sentence);
    }
}

pub fn warn(job: &Job, sentence: &str) {
    for run in job.leases().filter(|lease| lease.is_run()) {
        Note::Warning(run.token()).write(sentence);
    }
    tell(job, sentence);
}

/// Says that this process is ending the job. From now on `extend` is refused.
pub fn mark_as_ours_to_end(job: &Job) {
    let pid = std::process::id();
    let start = processes::stat(pid).map_or(0, |stat| stat.starttime);
    for lease in job.leases() {
        Note::Ender(lease.token()).write(&format!("{pid} {start}"));
    }
}

pub fn unmark(job: &Job) {
    for lease in job.leases() {
        Note::Ender(lease.token()).remove();
    }
}

/// Whether a process that still runs is ending the job.
pub fn is_being_ended(job: &Job) -> bool {
    let ender = |lease: &Entry| {
        let note = Note::Ender(lease.token()).read_from_root()?;
        let (pid, start) = note.split_once(' ')?;
        Some((text::number(pid)?, text::number(start)?))
    };
    job.leases().filter_map(ender).any(processes::may_live)
}

/// Leaves the reason where the owner, the history and a restart will find it.
pub fn give_notice(job: &Job, ending: Ending, reason: &str) {
    for lease in job.leases() {
        End { how: ending, reason: Some(reason) }.note_for(lease.token(), lease.uid);
        if let Some(container_id) = lease.container_id() {
            Note::Stopped { container_id }.write_for(lease.uid, reason);
        }
    }
    tell(job, &format!("this job is being ended: {reason}"));
}

pub fn has_notice(lease: &Entry) -> bool {
    Note::Ending(lease.token()).read(lease.uid).is_some()
}

/// For a job that goes on after all.
pub fn withdraw_notice(job: &Job) {
    for lease in job.leases() {
        let token = lease.token();
        let stopped = lease.container_id().map(|container_id| Note::Stopped { container_id });
        for note in stopped.into_iter().chain([Note::Reason(token), Note::Ending(token)]) {
            note.remove();
        }
    }
}
