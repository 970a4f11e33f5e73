//! GPUs that are attached only while commands run. Their lease lists the commands that have asked
//! for each. One that is killed stays listed, and so its GPUs stay attached.
//!
//! Whoever calls these has the lock of `attach`.

use anyhow::Result;
use rungpu_linux::file;
use rungpu_linux::life::Life;
use rungpu_runtime::request::Token;
use rungpu_runtime::start::served::Served;

/// One `rungpuctl attach` with a command.
pub struct Borrower(String);

impl Borrower {
    pub fn new() -> Result<Self> {
        Ok(Self(Token(file::random()?).to_string()))
    }
}

/// Notes an attach that took the lease `new`, and asked for the GPUs `named`, some of which the
/// container may have had. Without a borrower it is for good, and so ends their loans.
pub fn note(
    container: &Life,
    new: Option<Token>,
    named: &[String],
    borrower: Option<&Borrower>,
) -> Result<()> {
    let Some(served) = Served::with_life(container)? else { return Ok(()) };
    for mut lease in served.leases {
        let mut loans = lease.terms().loans.clone();
        match borrower {
            Some(Borrower(name)) if Some(lease.token()) == new => {
                loans.extend(lease.devices().iter().map(|uuid| (uuid.clone(), vec![name.clone()])));
            }
            Some(Borrower(name)) => {
                for (_, borrowers) in loans.iter_mut().filter(|(uuid, _)| named.contains(uuid)) {
                    borrowers.push(name.clone());
                }
            }
            None => loans.retain(|uuid, _| !named.contains(uuid)),
        }
        if loans != lease.terms().loans {
            lease.change_terms(|terms| terms.loans = loans)?;
        }
    }
    Ok(())
}

/// Notes that a command has ended, and returns those of its GPUs that nothing else has asked for.
pub fn end(container: &Life, Borrower(name): &Borrower) -> Result<Vec<String>> {
    let Some(mut served) = Served::with_life(container)? else { return Ok(Vec::new()) };
    let mut returned = Vec::new();
    for lease in &mut served.leases {
        let mut loans = lease.terms().loans.clone();
        for (uuid, borrowers) in loans.iter_mut().filter(|(_, all)| all.contains(name)) {
            borrowers.retain(|other| other != name);
            returned.push(uuid.clone());
        }
        if loans != lease.terms().loans {
            lease.change_terms(|terms| terms.loans = loans)?;
        }
    }
    // Two commands that start at once can each get a lease on one shared GPU.
    returned.retain(|uuid| {
        let mut leases = served.leases.iter().filter(|lease| lease.devices().contains(uuid));
        leases.all(|lease| lease.terms().loans.get(uuid).is_some_and(Vec::is_empty))
    });
    Ok(returned)
}
