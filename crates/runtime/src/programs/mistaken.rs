//! Telling someone who has typed `rungpu` that they mean `rungpuctl`. runc would only say that it has
//! no such command, or finds no `config.json`.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, bail};

use crate::oci::bundle::SPEC_NAME;
use crate::text::shell_word;

/// Those of `rungpuctl`'s commands that no runtime has.
const COMMANDS_FOR_PEOPLE: &str = "setup status top timeline attach detach evict extend enforce \
    drain reserve history usage register unregister cdi explain doctor selftest report warm \
    completions";
const FLAGS_FOR_PEOPLE: &str = "-n --count --gpus --memory --match --wait --time --name --numbers \
    --conflict-exit-code --json --files --for";

/// An engine puts its flags before the command, so none of its calls is taken for a person's.
pub fn refuse_call_for_rungpuctl(args: &[OsString]) -> Result<()> {
    let Some(command) = args.first().and_then(|command| command.to_str()) else { return Ok(()) };
    let words = || Vec::from_iter(args.iter().map(|arg| arg.to_string_lossy()));
    let is_for_people = match command {
        // Both programs have these.
        "run" | "list" | "resume" => {
            let words = words();
            let flags = || {
                let before_dashes = words.iter().take_while(|word| *word != "--");
                before_dashes.filter_map(|word| word.split('=').next())
            };
            let has_our_flag = flags().any(|it| FLAGS_FOR_PEOPLE.split(' ').any(|ours| ours == it));
            let names_a_bundle = ["-b", "-bundle", "--bundle", "-f", "--config", "-h", "--help"];
            let has_no_bundle = command == "run"
                && !flags().any(|flag| names_a_bundle.contains(&flag))
                && !Path::new(SPEC_NAME).exists();
            has_our_flag || has_no_bundle
        }
        _ => COMMANDS_FOR_PEOPLE.split(' ').any(|ours| ours == command),
    };
    if is_for_people {
        let line = Vec::from_iter(words().iter().map(|word| shell_word(word))).join(" ");
        let or_else = if command == "run" { ", or a bundle with a config.json" } else { "" };
        bail!(
            "this program is the runtime that engines call; you want `rungpuctl {line}`{or_else}"
        );
    }
    Ok(())
}
