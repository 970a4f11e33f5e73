//! `rungpuctl doctor`: what keeps containers from their GPUs here, and how to mend it.

mod checks;
mod findings;
mod ledger;

use std::process::ExitCode;

use anyhow::Result;
use clap::ValueEnum;

use crate::config::Loaded;
use crate::driver::Host;
use crate::engine::Engine;
use findings::Findings;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// It changes nothing, and fails if anything would stop a GPU container.
pub fn run(args: &Args, loaded: &Loaded) -> Result<ExitCode> {
    let (found, _) = examine(loaded)?;
    match args.json {
        true => super::print_json(&serde_json::json!({"findings": found}))?,
        false => super::print(&found.to_string())?,
    }
    Ok(if found.has_error() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// The findings, and the host unless the driver does not answer.
pub fn examine(loaded: &Loaded) -> Result<(Findings, Option<Host>)> {
    let config = &loaded.lenient().without_loading();
    let mut found = Findings::default();
    checks::config(found.of("config"), loaded);
    checks::runtime(found.of("runtime"), config);
    checks::cgroups(found.of("cgroups"));
    let has_module = checks::module(found.of("module"), config);
    let host = has_module.then(|| checks::libraries(found.of("libraries"), config)).flatten();
    if let Some(host) = &host {
        checks::gpus(found.of("gpus"), host);
        checks::nodes(found.of("nodes"), host, config)?;
    }
    for &engine in Engine::value_variants().iter().filter(|engine| engine.is_installed()) {
        checks::engine(found.of(engine.name()), engine);
    }
    checks::cdi_specs(found.of("cdi"), config, host.as_ref());
    ledger::check(found.of("ledger"));
    ledger::sharing(found.of("sharing"), config);
    Ok((found, host))
}
