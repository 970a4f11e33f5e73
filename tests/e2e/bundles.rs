//! `config.json` is read as runc reads it, and is given back as the user wrote it.

use std::fs;

use serde_json::{Value, json};

use crate::sim::{Bundle, Host, Outcome, Way, run, write};

const LIMIT: usize = 16 << 20;

/// Runs `gpus` in a bundle whose text has been changed.
fn run_with(bundle: &Bundle, change: impl FnOnce(String) -> String) -> Outcome {
    let mut start = bundle.run_command(Way::Shim, "gpus");
    write(bundle.spec_path(), change(bundle.spec().to_string()));
    run(&mut start)
}

#[test]
fn what_runc_accepts_is_read_as_runc_reads_it() {
    Host::with_minors(&[0, 1]).run(|sim| {
        let changes: [fn(String) -> String; 4] = [
            |text| text.replace("TERM=", r"HALF=\ud83d"),
            |text| text + "\n}, trailing",
            |text| text.replace("\"env\"", "\"Env\"").replace("\"linux\"", "\"LINUX\""),
            |text| format!("{},\"process\":{{\"cwd\":\"/\"}}}}", text.strip_suffix('}').unwrap()),
        ];
        for change in changes {
            assert_eq!(run_with(&sim.bundle(), change).success(), "none");
            assert_eq!(run_with(&sim.bundle().gpus("1"), change).success(), "1");
        }
    });
}

#[test]
fn a_file_just_under_the_limit_starts_twice_and_a_dense_one_is_refused_clearly() {
    Host::with_minors(&[0]).run(|sim| {
        let bundle = sim.bundle().gpus("0");
        let padded = |text: String| " ".repeat(LIMIT - 1 - text.len()) + &text;
        assert_eq!(run_with(&bundle, padded).success(), "0");
        assert_eq!(run(&mut bundle.call(Way::Shim, "run")).success(), "0");

        let dense = |text: String| format!("{{\"x\":[{}0],{}", "0,".repeat(15 << 19), &text[1..]);
        let bundle = sim.bundle().gpus("0").wrapped("prlimit --as=268435456");
        run_with(&bundle, dense).refusal(&["config.json has more than the limit of 500000 values"]);
    });
}

#[test]
fn the_users_own_gpu_hook_is_back_after_a_start_without_gpus() {
    Host::with_minors(&[0]).run(|sim| {
        let theirs = json!({"path": "/usr/local/bin/rungpu-hook", "args": ["x", "prestart"], "env": ["SECRET=1"]});
        let bundle = sim.bundle().gpus("0").push(&["hooks", "prestart"], theirs);
        let bundle = bundle.push(&["hooks", "prestart"], json!({"path": "/bin/true"}));
        let mut start = bundle.run_command(Way::Shim, "gpus");
        let read = || fs::read_to_string(bundle.spec_path()).unwrap();
        let original = read();
        assert_eq!(run(&mut start).success(), "0");
        let ours = &bundle.spec()["hooks"]["prestart"][1];
        assert!(ours["args"][2] == "--grant" && !ours["args"].to_string().contains("SECRET"), "{ours}");

        write(bundle.spec_path(), read().replace("DEVICES=0", "DEVICES="));
        assert_eq!(run(&mut start).success(), "none");
        let original: Value = serde_json::from_str(&original.replace("DEVICES=0", "DEVICES=")).unwrap();
 assert_eq!(bundle.spec(), original);
    });
}
