//! The modules of `src/` import each other in one direction only.

use std::path::Path;
use std::process::Command;

/// Each may use those before it.
const TOP: &str = "text version table logging installation linux typed gpu request config driver \
                   select plan cdi oci container engine lease history start admin check cli";
const LEASE: &str = "owner rules ledger job limits line_up wait";

/// The imports by which a module in `dir` uses a later one. `path` is how they name `dir`.
fn upward_imports(dir: &str, path: &str, layers: &str) -> String {
    let layers = Vec::from_iter(layers.split_whitespace());
    let mut found = String::new();
    for (index, layer) in layers.iter().enumerate().take(layers.len() - 1) {
        let later = layers[index + 1..].join("|");
        let file = format!("{dir}/{layer}.rs");
        // For a module that is one file, `super` is `dir` too.
        let (place, path) = if Path::new(&file).exists() {
            (file, format!("({path}|super)"))
        } else {
            (format!("{dir}/{layer}"), path.to_owned())
        };
        let pattern = format!(r"^use .*\b{path}::(\{{([^}}]*, )?)?({later})\b");
        let output = Command::new("grep").args(["-rnE", &pattern, &place]).output().unwrap();
        found += &String::from_utf8_lossy(&[output.stdout, output.stderr].concat());
    }
    found
}

#[test]
fn no_module_imports_one_above_it() {
    assert_eq!(upward_imports("src", "crate", TOP), "");
    assert_eq!(upward_imports("src/lease", "crate::lease", LEASE), "");
    assert_ne!(upward_imports("src", "crate", "start lease"), "", "the search finds nothing");
}

/// `vendor` is in no layer: every module may hold a vendor, and each make has a part in most jobs.
#[test]
fn only_a_vendors_own_commands_use_its_module() {
    let pattern = r"\bmakes::(amd|nvidia)\b";
    let output = Command::new("grep").args(["-rlE", pattern, "src"]).output().unwrap();
    let files = String::from_utf8(output.stdout).unwrap();
    let is_its_own = |file: &&str| file.starts_with("src/makes/") || file.contains("nvidia");
    let mut others = Vec::from_iter(files.lines().filter(|file| !is_its_own(file)));
    others.sort_unstable();
    // The probe has a check that loads libcuda, and the others are tests.
    assert_eq!(others, ["src/check/selftest/probe.rs", "src/fuzz.rs", "src/request/tests.rs"]);
}
