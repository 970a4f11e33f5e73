//! The model test: random sequences of operations, done both to the shipped programs and to a small
//! model of the manual's rules. It finds the faults that show only where two features meet.
//!
//! To add an operation, give it a variant in `operation.rs`. The compiler then asks when it may be
//! done (`admission.rs`), what it does (`rules.rs`), and for its command line (`driver.rs`). A line
//! in the table of `generate.rs` puts it into the sequences.

mod accounts;
mod admission;
mod checks;
mod driver;
mod generate;
mod limits;
mod logins;
mod make;
mod operation;
mod process;
mod queue;
mod rules;
mod shrink;
mod trial;

use std::fmt::Write;
use std::time::Duration;

use crate::sim::Cgroups;
use crate::stress::setting;
use checks::Checked;
use driver::Driver;
use generate::Generator;
use make::Make;
use operation::Operation;
use shrink::Failure;
use trial::Trial;

/// The seeds take turns on these.
const HOSTS: [(Make, Cgroups); 6] = [
    (Make::Nvidia, Cgroups::V1),
    (Make::Nvidia, Cgroups::V2),
    (Make::Amd, Cgroups::V1),
    (Make::AmdBesideNvidia, Cgroups::V2),
    // Here the packages' units are installed, and each `run` is started from its owner's login.
    (Make::Nvidia, Cgroups::Systemd),
    (Make::Amd, Cgroups::Systemd),
];
/// The random operations of one sequence.
const LENGTH: usize = 30;
/// Most sequences that are tried while shrinking fail, and each may wait this long to do so.
const PATIENCE_WHILE_SHRINKING: Duration = Duration::from_secs(3);

#[test]
fn the_programs_keep_the_rules_in_random_sequences_of_operations() {
    let first = setting("RUNGPU_MODEL_SEED", 1);
    let seeds = first..first + setting("RUNGPU_MODEL_SEQUENCES", 6);
    for (remainder, (make, cgroups)) in (0..).zip(HOSTS) {
        make.host().cgroups(cgroups).run(|sim| {
            let mut driver = Driver::new(sim, make);
            let mut steps = 0;
            for seed in seeds.clone().filter(|seed| *seed as usize % HOSTS.len() == remainder) {
                let mut trial = Trial::new(&mut driver, patience());
                let outcome = run_sequence(&mut trial, seed);
                steps += trial.done.len();
                if let Err(broken) = outcome {
                    let failure = Failure { operations: trial.done, broken };
                    panic!("{}", explain(&mut driver, seed, failure));
                }
            }
            eprintln!(
                "{make:?}, cgroup {cgroups:?}: the rules held after each of {steps} operations"
            );
        });
    }
}

/// How long to wait for what must happen. Less of it has a failure reported sooner.
fn patience() -> Duration {
    Duration::from_secs(setting("RUNGPU_MODEL_PATIENCE", 60).into())
}

fn run_sequence(trial: &mut Trial, seed: u32) -> Checked {
    let mut generator = Generator::new(seed);
    for operation in generator.opening() {
        trial.step(operation)?;
    }
    for _ in 0..LENGTH {
        trial.step(generator.next(&trial.model))?;
    }
    while let Some(operation) = generate::wind_down(&trial.model) {
        trial.step(operation)?;
    }
    Ok(())
}

/// Leaves out the operations that the model no longer admits, as for a container that never starts.
fn replay(driver: &mut Driver, operations: &[Operation], patience: Duration) -> Option<Failure> {
    let mut trial = Trial::new(driver, patience);
    for operation in operations {
        if trial.model.admits(operation)
            && let Err(broken) = trial.step(operation.clone())
        {
            return Some(Failure { operations: trial.done, broken });
        }
    }
    None
}

fn explain(driver: &mut Driver, seed: u32, failure: Failure) -> String {
    let whole = describe(&failure);
    let shrunk =
        shrink::shrink(failure, patience() * 5, |it| replay(driver, it, PATIENCE_WHILE_SHRINKING));
    // On a busy machine the little patience of shrinking can itself make a sequence fail.
    let description = match replay(driver, &shrunk.operations, patience()) {
        Some(again) => describe(&again),
        None => format!("{whole}It does not fail each time, so it could not be shrunk.\n"),
    };
    format!(
        "{description}To see it again: RUNGPU_MODEL_SEED={seed} RUNGPU_MODEL_SEQUENCES=1 cargo \
         test --test e2e model::"
    )
}

fn describe(Failure { operations, broken }: &Failure) -> String {
    let mut text = format!("This rule is broken: {}.\nAfter\n", broken.rule);
    for operation in operations {
        writeln!(text, "    {operation}").unwrap();
    }
    writeln!(text, "{}", broken.detail).unwrap();
    text
}
