//! `rungpuctl top` in a real terminal, and `status --me`.

use std::process::Child;

use super::outside::python;
use super::{add_users, by, job, json_of, set_use, stop};
use crate::sim::{Host, Sim, command, run, sh, spawn, wait_until};

const TMUX: &str = "tmux -S /run/tmux -f /dev/null";

fn open_top(user: &str, columns: u32, lines: u32) {
    let top = format!("{} rungpuctl top; echo $? >/run/ended", by(user));
    sh(&format!(
        "rm -f /run/ended; {TMUX} start \\; set -s exit-empty off \\; set -g status off \\; new -d -x {columns} -y {lines} '{top}' >/dev/null 2>&1"
    ));
}

/// What the terminal shows once it has this text, with single blanks between the words.
fn screen_with(text: &str) -> String {
    let screen = || sh(&format!("{TMUX} capture-pane -p | tee /run/screen | tr -s ' '"));
    wait_until(text, || screen().contains(text));
    let shown = screen();
    println!("{}", sh("cat /run/screen"));
    shown
}

fn quit() {
    sh(&format!("{TMUX} send-keys q"));
    wait_until("it has quit", || sh("cat /run/ended 2>/dev/null || true") == "0");
    sh(&format!("{TMUX} kill-server"));
    wait_until("tmux has ended", || !run(&mut command(&format!("{TMUX} list-sessions"))).ok);
}

fn a_busy_day(sim: &Sim) -> Vec<Child> {
    add_users();
    sim.config("[[quota]]\nowners = ['*']\nmax-gpus = 4\nmax-time = '72h'");
    let mut jobs = vec![
        job(sim, "leases", "ann", "train", "--gpus 0-3 --time 8h sleep 600"),
        job(sim, "leases", "bob", "notebook", "--gpus device=4 --memory 8GiB sleep 600"),
        job(sim, "leases", "cy", "eval", "--gpus device=4 --memory 4GiB sleep 600"),
    ];
    jobs.push(python("cy"));
    sim.occupy(5, jobs[3].id());
    for (gpu, percent, mebibytes) in [
        (0, 98, 30000),
        (1, 97, 30000),
        (2, 99, 30000),
        (3, 96, 30000),
        (4, 12, 9000),
        (5, 64, 20480),
        (6, 0, 0),
        (7, 0, 0),
    ] {
        set_use(sim, gpu, percent, mebibytes);
    }
    sh("rungpuctl drain 7");
    let sweep = |number| {
        spawn(&mut command(&format!(
            "{} rungpuctl run --count 1 --wait forever --name sweep-{number} sleep 600",
            by("ann")
        )))
    };
    jobs.extend((1..=40).map(sweep));
    wait_until("all wait", || sim.status()["queue"].as_array().unwrap().len() == 40);
    jobs.push(job(sim, "queue", "bob", "big", "--count 3 sleep 600"));
    jobs
}

#[test]
fn eight_gpus_and_a_sweep_fit_on_a_small_screen() {
    Host::with_gpus(8).run(|sim| {
        let jobs = a_busy_day(sim);
        for (columns, lines) in [(80, 24), (160, 40)] {
            open_top("bob", columns, lines);
            let screen = screen_with("q quits");
            let outsider = format!("busy cy python[{}]", jobs[3].id());
            for part in [
                "|] 98%",
                "held ann train",
                "7h 59m",
                &outsider,
                "no lease",
                "drained",
                "\n cy eval",
                "ann 40 like sweep-",
                "41 bob big 3 GPUs",
                "of at most 4 GPUs. A job may run for 72h",
            ] {
                assert!(screen.contains(part), "no {part:?} in:\n{screen}");
            }
            assert_eq!(
                (screen.contains("MODEL"), screen.contains("scroll")),
                (columns > 80, false)
            );
            quit();
        }

        let own = sh(&format!("{} rungpuctl status --me | tr -s ' '", by("bob")));
        assert!(
            own.contains("4 notebook")
                && own.contains("41 big")
                && !own.contains("ann")
                && !own.contains("eval"),
            "{own}"
        );
        assert!(sh(&format!("{} rungpuctl status --me", by("cy"))).contains("python["));
        let own = json_of(&format!("{} rungpuctl status --me --json", by("bob")));
        assert!(
            own["queue"][0]["place"] == 41
                && own["leases"].as_array().unwrap().len() == 1
                && own["owners"][0]["max_gpus"] == 4.0,
            "{own}"
        );
        jobs.into_iter().rev().for_each(stop);
    });
}

#[test]
fn it_follows_changes_shows_faults_and_takes_names_as_text() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        open_top("ann", 80, 24);
        screen_with("free");
        let program = "/run/a\u{1b}[2Jb";
        crate::sim::link(program, "/bin/sleep");
        let holder = spawn(command(program).arg("600"));
        sim.occupy(0, holder.id());
        assert!(screen_with("busy root").contains("[2Jb"));
        sim.config("nonsense");
        assert!(screen_with("Fault in the config").starts_with("GPU LOAD"));
        quit();
        stop(holder);
        run(&mut command("rungpuctl top")).refusal(&["needs a terminal"]);
    });
}

#[test]
fn many_gpus_scroll() {
    Host::with_gpus(64).run(|_| {
        add_users();
        open_top("ann", 80, 24);
        assert!(screen_with("Lines 1-20 of 64").contains("ann has 0 GPUs."));
        sh(&format!("{TMUX} send-keys NPage NPage NPage NPage NPage NPage"));
        assert!(screen_with("Lines 45-64 of 64").contains("\n63 "));
        quit();
    });
}
