//! `rungpuctl setup`.

use std::io;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use rungpu_linux::user;
use rungpu_runtime::config::{Config, Loaded, Scheduler};
use rungpu_runtime::driver::Refresh;
use rungpu_runtime::makes;
use rungpu_runtime::request::HOLD;
use rungpu_runtime::text::{OneLine, plural};

use super::check::show_selftest;
use crate::admin::warm::warm;
use crate::check::doctor;
use crate::cli::output::print;
use crate::engine::gpus_flag::Obstacle;
use crate::engine::{self, Engine, dockerd};
use crate::setup::lab::NewConfig;
use crate::setup::{Plan, Step};

#[derive(clap::Args)]
pub struct Args {
    /// Also set up a shared server, with quotas and with rungpu as the default runtime
    #[arg(long)]
    lab: bool,
    /// Ask nothing. Docker is then restarted only if it runs no container
    #[arg(long, short)]
    yes: bool,
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: &Args, loaded: &Loaded) -> Result<ExitCode> {
    ensure!(user::is_admin(), "only root can set this host up; use sudo");
    let config = loaded.strict()?;
    show_gpus(&if args.dry_run { config.without_loading() } else { config.clone() })?;
    let plan = Plan::for_this_host(args.lab, loaded)?;
    let needs_restart =
        plan.engines.contains(&Engine::Docker) && docker_needs_restart(args, config);
    show_plan(&plan, needs_restart)?;
    if args.dry_run {
        return Ok(ExitCode::SUCCESS);
    }
    let has_work = !plan.steps.is_empty() || needs_restart;
    if has_work && !args.yes && !agrees("Go on?")? {
        bail!("nothing was changed; answer `y`, or give --yes");
    }
    for (number, step) in (1..).zip(&plan.steps) {
        if let Err(error) = step.take(config) {
            bail!(
                "step {number} has failed: {error:#}; mend that, and `rungpuctl setup` does what is left"
            );
        }
    }

    // A step may have changed the config.
    let loaded = &Loaded::read();
    warm(loaded)?;
    if needs_restart && may_restart_docker(args)? {
        print("Restarting Docker.\n")?;
        dockerd::restart()?;
    }
    let is_sound = prove(&plan, loaded)?;
    if args.lab {
        print("\nLet each of your users hold GPUs, with `sudo usermod -aG rungpu NAME`.\n")?;
    }
    Ok(if is_sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs the self-test, and says what is left to do. `false` if there is a failure or an error.
fn prove(plan: &Plan, loaded: &Loaded) -> Result<bool> {
    let is_under_slurm = loaded.lenient().allocator.scheduler == Some(Scheduler::Slurm);
    let mut is_sound = true;
    if !is_under_slurm {
        print("\nThe self-test:\n")?;
        is_sound = show_selftest(loaded)?;
    }
    let (findings, _) = doctor::examine(loaded);
    is_sound &= !findings.has_error();
    let problems = findings.into_problems();
    if let Some(problems) = &problems {
        print(&format!("\nThis is left to do:\n{problems}"))?;
    }
    if is_under_slurm {
        print(
            "\nOnly a job gets GPUs here. To try one, run `sudo srun --gpus 1 rungpuctl selftest`.\n",
        )?;
    } else if plan.engines.is_empty() && engine::is_kubernetes_node() {
        print("\nNo engine was set up. `rungpuctl register` sets up the engine of the pods.\n")?;
    } else if plan.engines.is_empty() {
        print("\nNo engine was set up. Run this again once Docker or Podman is installed.\n")?;
    } else if is_sound && problems.is_none() {
        print("\nThis host is set up.\n")?;
    }
    Ok(is_sound)
}

fn show_gpus(config: &Config) -> Result<()> {
    for vendor in makes::served(config) {
        let host = makes::discover(vendor, config, Refresh::Never)?;
        let first = host.gpus.first().context("the driver finds no GPU; see `rungpuctl doctor`")?;
        let count = host.gpus.len();
        let model = OneLine(&first.model);
        print(&format!(
            "Found {count} GPU{} ({model}), with driver {}.\n",
            plural(count),
            host.driver
        ))?;
    }
    Ok(())
}

fn show_plan(plan: &Plan, needs_restart: bool) -> Result<()> {
    match Vec::from_iter(plan.engines.iter().map(|engine| engine.title())).join(" and ").as_str() {
        "" => print("Found no Docker or Podman to set up.\n")?,
        found => print(&format!("Found {found}.\n"))?,
    }
    for note in &plan.notes {
        print(&format!("{note}\n"))?;
    }
    for step in &plan.steps {
        if let Step::Lab(config) = step {
            show_effects(config)?;
        }
    }
    let mut lines = Vec::from_iter(plan.steps.iter().map(Step::to_string));
    if needs_restart {
        lines.push(
            "Restart Docker if it does not know --gpus yet. You are asked if that stops anything."
                .into(),
        );
    }
    if lines.is_empty() {
        return print("\nThere is nothing to change.\n");
    }
    print("\nThe steps:\n")?;
    (1..).zip(lines).try_for_each(|(number, line)| print(&format!("  {number}. {line}\n")))
}

fn show_effects(config: &NewConfig) -> Result<()> {
    let on_jobs = config.effects()?;
    if on_jobs.is_empty() {
        print("\nrungpu knows of no job that is running.\n")?;
    } else {
        print(&format!("\nUnder a lab's limits:\n  {}\n", on_jobs.join("\n  ")))?;
    }
    let on_restarts = config.effects_on_restarts();
    if on_restarts.is_empty() {
        return Ok(());
    }
    print(&format!(
        "\nA container that exists already, even one that is stopped or is not listed here, changes \
         at its next start:\n  {}\nTo keep a service as it is, make it anew with {HOLD}=shared \
         before you go on.\n",
        on_restarts.join("\n  ")
    ))
}

fn docker_needs_restart(args: &Args, config: &Config) -> bool {
    if args.dry_run {
        Obstacle::without_asking(config) == Some(Obstacle::PerhapsNotRestarted)
    } else {
        Obstacle::here(config) == Some(Obstacle::NotRestarted)
    }
}

fn may_restart_docker(args: &Args) -> Result<bool> {
    let containers = dockerd::running_containers()?;
    if containers.is_empty() {
        return Ok(true);
    }
    let names = Vec::from_iter(containers.iter().map(dockerd::Container::name)).join(", ");
    print(&format!("\nRestarting Docker stops these containers: {}.\n", OneLine(&names)))?;
    let may = !args.yes && agrees("Restart Docker now?")?;
    if !may {
        print("Docker is not restarted.\n")?;
    }
    Ok(may)
}

/// The end of the input is a no.
fn agrees(question: &str) -> Result<bool> {
    print(&format!("{question} [y/N] "))?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).context("cannot read the answer")?;
    Ok(["y", "yes"].iter().any(|yes| answer.trim().eq_ignore_ascii_case(yes)))
}
