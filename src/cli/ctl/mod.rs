//! `rungpuctl`: the command for people.

mod attach;
pub mod cdi;
mod check;
mod drain;
mod evict;
mod explain;
mod history;
mod list;
mod moment;
pub mod register;
mod run;
mod setup;
mod status;
mod timeline;
mod top;
mod usage;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{CommandFactory, Parser, Subcommand};
use rungpu_runtime::config::Loaded;

use super::output::print;
use crate::check::selftest::probe;
use crate::{admin, fence};

/// Shows and shares out the GPUs that rungpu gives to containers.
#[derive(Parser)]
#[command(name = "rungpuctl", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Set this host up for GPU containers, and prove that they work
    ///
    /// It finds the GPUs, Docker and Podman, shows what it would change, asks, makes the changes and
    /// runs the self-test. Running it again is safe, and does only what is left to do.
    Setup(setup::Args),
    /// List the GPUs and the driver, asking the driver afresh
    List(list::Args),
    /// Show who holds each GPU, and who is waiting
    Status(status::Args),
    /// Watch the GPUs, their jobs, the queue and your quota on one screen. q quits
    Top,
    /// Draw who has had each GPU, who has it and until when, and who has booked it
    Timeline(timeline::Args),
    /// Hold GPUs while a command runs on the host, or while you are in a shell
    ///
    /// The command gets them in CUDA_VISIBLE_DEVICES, or for AMD in ROCR_VISIBLE_DEVICES. Where the
    /// packages are installed, it can open no others. A container that it starts gets the same GPUs
    /// if it is passed RUNGPU_LEASE.
    Run(run::Args),
    /// Give GPUs to a running container
    ///
    /// A process that has already initialised CUDA does not see a new GPU. A restart gives the
    /// container what its own variables ask for.
    Attach(attach::Attach),
    /// Take GPUs from a running container: those that are listed, or all
    Detach(attach::Detach),
    /// End a job or a waiter, and return when its GPUs are free
    ///
    /// The job gets SIGTERM, and SIGKILL once allocator.grace is over. Root may evict any job, and a
    /// user those that they started as themselves.
    Evict(evict::Evict),
    /// Give a job more time
    ///
    /// A user may extend the jobs that they started, as far as their quota's max-time. Root may
    /// extend any job, until someone else's booking begins. The job's idle time starts anew.
    Extend(evict::Extend),
    /// Warn or end the jobs that reach their time or idle limit, and bring the history up to date
    ///
    /// The packages run this every minute, from rungpu-enforce.timer.
    Enforce(evict::Enforce),
    /// Let the jobs on some GPUs finish, and admit no new ones
    Drain(drain::Drain),
    /// Admit only some owners' jobs to some GPUs, from now or from a later time
    Reserve(drain::Reserve),
    /// Open drained or reserved GPUs to everybody again
    Resume(drain::Resume),
    /// List the jobs that have ended
    History(history::Args),
    /// Add up the GPU-hours of each owner, running jobs included
    Usage(history::Args),
    /// Add rungpu to an engine's runtimes
    Register {
        #[command(flatten)]
        args: register::Args,
        /// Also make it the engine's default
        #[arg(long)]
        default: bool,
    },
    /// Take rungpu out of an engine's config again
    Unregister(register::Args),
    /// Write a CDI spec for the devices nvidia.com/gpu=NAME or amd.com/gpu=NAME
    Cdi(cdi::Args),
    /// Show what a container would get and why, without changing anything
    Explain(explain::Args),
    /// Find what keeps containers from their GPUs, and say how to mend it
    ///
    /// The exit status is 1 if there is an error, and 0 if there are only warnings.
    Doctor(check::Doctor),
    /// Prove that containers can compute on this host's GPUs
    ///
    /// It starts small containers from the host's own files, through the shim and through the hook,
    /// and on NVIDIA's GPUs runs a CUDA kernel in each. It needs no image, network, engine or CUDA toolkit. The exit
    /// status is 1 if a step fails, or if no container could be given a GPU.
    Selftest(check::Args),
    #[command(hide = true, name = probe::COMMAND)]
    SelftestProbe(probe::Args),
    /// Describe this host for a bug report, without UUIDs and the names of the host and its users
    Report,
    /// Fill the cache, make the device nodes, and bring the fence and our CDI specs up to date
    Warm,
    /// Answer the connection on stdin, for rungpu-fence.socket
    #[command(hide = true)]
    FenceStep,
    /// Take the fence down, for the removal of the package
    #[command(hide = true)]
    FenceOff,
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a directory
    #[command(hide = true)]
    Manual { dir: std::path::PathBuf },
}

pub fn main() -> Result<ExitCode> {
    let cli = Cli::parse();
    let config = &Loaded::read();
    match cli.command {
        Command::Setup(args) => return setup::run(&args, config),
        Command::List(args) => list::run(&args, config.strict()?)?,
        Command::Status(args) => status::run(&args, config)?,
        Command::Top => top::run()?,
        Command::Timeline(args) => timeline::run(&args, config)?,
        Command::Run(args) => return run::run(&args, config.strict()?),
        Command::Register { args, default } => {
            register::register(&args, "rungpu", default, config.strict()?)?
        }
        Command::Unregister(args) => register::unregister(&args)?,
        Command::Attach(args) => return attach::attach(&args, config.strict()?),
        Command::Detach(args) => attach::detach(&args, config.lenient())?,
        Command::Evict(args) => evict::evict(&args, config)?,
        Command::Extend(args) => evict::extend(&args, config.strict()?)?,
        Command::Enforce(args) => evict::enforce(&args, config)?,
        Command::Drain(args) => drain::drain(&args, config.lenient())?,
        Command::Reserve(args) => drain::reserve(&args, config.lenient())?,
        Command::Resume(args) => drain::resume(&args, config.lenient())?,
        Command::History(args) => history::history(&args)?,
        Command::Usage(args) => usage::run(&args, config.lenient())?,
        Command::Cdi(args) => cdi::run(&args, config.strict()?)?,
        Command::Explain(args) => explain::run(&args, config)?,
        Command::Doctor(args) => return check::doctor(&args, config),
        Command::Selftest(args) => return check::selftest(&args, config),
        Command::SelftestProbe(args) => check::selftest_probe(&args)?,
        Command::Report => check::report(config)?,
        Command::Warm => admin::warm::warm(config)?,
        Command::FenceStep => fence::step::serve()?,
        Command::FenceOff => fence::lower()?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "rungpuctl", &mut script);
            print(&String::from_utf8(script)?)?;
        }
        Command::Manual { dir } => clap_mangen::generate_to(Cli::command(), dir)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn parse_reason(text: &str) -> Result<String> {
    ensure!(text.chars().count() <= 200, "a reason has at most 200 characters");
    Ok(text.trim().into())
}
