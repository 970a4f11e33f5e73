//! What the users' logins can open, on a host with the packages' units.

use std::collections::BTreeMap;

use super::checks::{Checked, ensure};
use super::driver::Driver;
use super::operation::{Gpus, Operation, all_gpus};
use super::rules::Model;

pub const USERS: [&str; 2] = ["ann", "bob"];

/// The GPUs that each user may still have, because their lease has ended with nobody there to say so.
#[derive(Default)]
pub struct Logins {
    lingering: BTreeMap<&'static str, Gpus>,
}

impl Logins {
    pub fn check(
        &mut self,
        before: &Model,
        operation: &Operation,
        model: &Model,
        driver: &mut Driver,
    ) -> Checked {
        for user in USERS {
            let Some(seen) = driver.look_as(user) else { return Ok(()) };
            let lingering = self.lingering.entry(user).or_default();
            lingering.extend(before.open_to(user));
            lingering.retain(|gpu| {
                !before.closes_ended_leases(operation) && !is_granted(*gpu, before, model)
            });

            // Whether a lost GPU's node opens says nothing.
            let sound =
                Gpus::from_iter(all_gpus().into_iter().filter(|gpu| !model.gpus[*gpu].is_lost));
            let seen = &seen & &sound;
            let own = &model.open_to(user) & &sound;
            let is_right = seen.is_superset(&own) && (&seen - &own).is_subset(lingering);
            let rule = "a login can open its user's GPUs and those outside the pool, and no others";
            ensure!(is_right, rule, "{user} can open {seen:?}, and not {own:?}");
        }
        Ok(())
    }
}

/// Whether a job has got the GPU in this step.
fn is_granted(gpu: usize, before: &Model, model: &Model) -> bool {
    model
        .holders
        .keys()
        .any(|name| model.gpus_of(*name).contains(&gpu) && !before.gpus_of(*name).contains(&gpu))
}

impl Model {
    fn open_to(&self, user: &str) -> Gpus {
        if !self.config.has_fence {
            return all_gpus();
        }
        let mut gpus = &all_gpus() - &self.config.pool;
        // Every other job's owner is only declared.
        for holder in self.holders.values().filter(|it| it.owner == user && it.job.letter == 'r') {
            gpus.extend(holder.gpus());
        }
        gpus
    }

    fn closes_ended_leases(&self, operation: &Operation) -> bool {
        match operation {
            Operation::Stop(name) | Operation::Interrupt(name) => {
                self.is_run(*name) && !self.holders[name].is_orphan
            }
            Operation::Evict(_)
            | Operation::EvictOwner(_)
            | Operation::Enforce
            | Operation::EnforceInOutage
            | Operation::Configure(_) => true,
            _ => false,
        }
    }
}
