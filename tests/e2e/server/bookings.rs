//! Reservations for a later time, and the timeline.

use serde_json::json;

use super::{add_users, endings, enforce_until, job, json_of, of, stop};
use crate::sim::{Health, Host, Way, command, finish, run, sh, wait_until};

#[test]
fn a_time_is_local_and_printed_back_and_a_bad_one_changes_nothing() {
    Host::with_gpus(2).run(|_| {
        let book = |gpus: &str, from: &str| {
            let line = format!("env TZ=JST-9 rungpuctl reserve {gpus} --for ann --time 2h --from");
            run(command(&line).arg(from))
        };
        assert_eq!(
            book("0", "2099-01-15 09:00").success(),
            "GPU 0 is booked for ann from Thu 2099-01-15 09:00 JST to Thu 2099-01-15 11:00 JST."
        );
        assert!(book("0", "2099-01-15T02:00Z").success().contains("from Thu 2099-01-15 11:00 JST"));
        book("0", "Tomorrow 9:00").success();
        let stored = sh("cat /var/lib/rungpu/closures.json");
        book("1,0", "2099-01-15 08:00")
            .refusal(&["GPU 0 is already reserved for ann from Thu 2099-01-15 09:00 JST"]);
        book("7", "2099-01-01").refusal(&["GPU 7"]);
        for (from, why) in
            [("yesterday", "in the past"), ("9", "9:00"), ("whenever", "a time is a date")]
        {
            let outcome = book("1", from);
            assert!(!outcome.ok && outcome.stderr.contains(why), "{outcome:?}");
        }
        assert_eq!(sh("cat /var/lib/rungpu/closures.json"), stored);
    });
}

#[test]
fn until_the_slot_others_use_the_gpu_last_and_only_for_as_long_as_it_is_free() {
    Host::with_minors(&[0, 1]).run(|sim| {
        sh("rungpuctl reserve 0 --for ann --from 5h --time 1d");
        let other = of(sim, "bob").count(1).sleeper(Way::Shim);
        assert_eq!(other.exec("gpus"), "1");
        let asking = |time: &str| of(sim, "bob").count(1).env(&format!("RUNGPU_TIME={time}"));
        asking("6h").refused(Way::Shim, &["GPU 0 is booked for ann in", "sooner than the 6h"]);
        let short = asking("4h").run(Way::Shim, "gpus");
        assert_eq!([short.stdout, short.stderr], ["0", ""]);
        assert_eq!(of(sim, "ann").count(1).env("RUNGPU_TIME=6h").output(Way::Shim, "gpus"), "0");
        let open_ended = of(sim, "bob").count(1).run(Way::Shim, "gpus");
        assert!(open_ended.stderr.contains("GPU 0 is booked for ann in"), "{open_ended:?}");

        let _job = asking("1h").sleeper(Way::Shim);
        let name = sim.status()["gpus"][0]["holders"][0]["name"].as_str().unwrap().to_owned();
        run(&mut command(&format!("rungpuctl extend {name} --time 6h")))
            .refusal(&["booked for ann"]);
    });
}

#[test]
fn the_slot_ends_those_that_were_told_and_not_those_that_were_there_before() {
    Host::with_minors(&[0, 1, 2]).run(|sim| {
        sim.config("[allocator]\ngrace = 0");
        let earlier = of(sim, "cy").gpus("0").sleeper(Way::Shim);
        let book = of(sim, "cy").gpus("none").sleeper(Way::Shim);
        let later = of(sim, "bob").gpus("1");
        let said = sh("rungpuctl reserve all --for ann --from 1h --time 1h");
        assert!(said.contains("c0 of cy is in the way, and has no time limit"), "{said}");
        let _later = later.sleeper(Way::Shim);
        assert_eq!(sh("rungpuctl attach c1 2 >/dev/null; rungpuctl enforce"), "");

        // The hour passes.
        sh("cd /var/lib/rungpu; jq '.bookings[].from.since_boot.secs = 0' closures.json >new
            mv new closures.json");
        enforce_until("Ending c2 of bob: its GPU is booked for ann");
        assert_eq!([earlier.exec("gpus"), book.exec("gpus")], ["0", "none"]);
        assert_eq!(sim.states(), "held reserved reserved");
        assert_eq!(endings(), ["bob c2 booked", "cy c1 detached"]);
        of(sim, "bob").gpus("1").refused(Way::Shim, &["reserved for ann"]);
        assert_eq!(of(sim, "ann").count(2).output(Way::Shim, "gpus"), "1,2");
    });
}

#[test]
fn reserve_and_resume_say_what_they_undo_and_leave_the_rest() {
    Host::with_gpus(1).run(|sim| {
        let bookings = || sim.status()["gpus"][0]["bookings"].as_array().unwrap().len();
        sh("rungpuctl reserve 0 --for ann --time 1h
            rungpuctl reserve 0 --for bob --from 2h --time 1h; rungpuctl reserve 0 --for cy --from 4h --time 1h");
        run(&mut command("rungpuctl reserve 0 --for cy --from 30m --time 1h")).refusal(&["for ann"]);
        run(&mut command("rungpuctl reserve 0 --for cy --time 3h")).refusal(&["for bob"]);
        assert!(sh("rungpuctl reserve 0 --for cy --time 1h").contains("before: reserved for ann"));

        assert!(sh("rungpuctl resume 0 --for BOB").starts_with("GPU 0 is no longer booked for bob"));
        assert_eq!((sim.states(), bookings()), ("reserved".into(), 1));
        let said = sh("rungpuctl resume 0");
        assert!(said.contains("It was reserved for cy") && said.contains("stays booked for cy"), "{said}");
        assert_eq!((sim.states(), bookings()), ("free".into(), 1));
    });
}

#[test]
fn reserved_gpus_are_outside_their_owners_quota() {
    Host::with_minors(&[0, 1, 2, 3, 4]).run(|sim| {
        add_users();
        sim.config("[[quota]]\nowners = ['*']\nmax-gpus = 1");
        sh("rungpuctl reserve 3,4 --for ann --time 1h");
        assert_eq!(of(sim, "ann").count(3).output(Way::Shim, "gpus").len(), "0,3,4".len());
        of(sim, "ann").count(4).refused(Way::Shim, &["max-gpus = 1"]);
        let _own = of(sim, "ann").gpus("0").sleeper(Way::Shim);
        let reserved = of(sim, "ann").count(2).sleeper(Way::Shim);
        assert_eq!(reserved.exec("gpus"), "3,4");
        of(sim, "ann").count(1).refused(Way::Shim, &["ann already holds 1"]);

        let waiter = job(sim, "queue", "ann", "more", "-n 1 printenv RUNGPU_ASSIGNED");
        assert_eq!(sim.states(), "held free free held held");
        drop(reserved);
        assert!([sim.uuid(3), sim.uuid(4)].contains(&finish(waiter).success().as_str()));
    });
}

#[test]
fn a_reserved_gpu_that_is_lost_stays_outside_the_quota() {
    Host::with_minors(&[0, 1]).run(|sim| {
        sim.config("[[quota]]\nowners = ['*']\nmax-gpus = 1");
        sh("rungpuctl reserve 0 --for ann --time 1h");
        let _reserved = of(sim, "ann").gpus("0").sleeper(Way::Shim);
        sim.change(|host| host.gpus[0].health = Health::OffTheBus);
        assert_eq!(of(sim, "ann").count(1).output(Way::Shim, "gpus"), "1");
    });
}

#[test]
fn a_share_that_fits_neither_its_reserved_gpu_nor_the_quota_holds_up_nobody() {
    Host::with_minors(&[0, 1, 2]).run(|sim| {
        add_users();
        sim.config("[[quota]]\nowners = ['*']\nmax-gpus = 1");
        sh("rungpuctl reserve 2 --for ann --time 1h");
        let _both = of(sim, "ann").count(2).sleeper(Way::Shim);
        let waiter = job(sim, "queue", "ann", "more", "--memory 1GiB true");
        assert_eq!(sim.column("queue", "waits_for"), "quota");
        of(sim, "bob").count(1).output(Way::Shim, "gpus");
        stop(waiter);
    });
}

#[test]
fn the_timeline_draws_the_past_the_present_and_what_is_to_come() {
    Host::with_minors(&[0, 1, 2]).run(|sim| {
        add_users();
        let now: u64 = sh("date +%s").parse().unwrap();
        let line = json!({
            "version": 1, "lease": "a".repeat(32), "owner": "cy\u{1b}", "holder": "old", "id": null, "gpus": [sim.uuid(0)],
            "weight": 1_000_000, "wait": 0, "start": now - 90_000, "end": now - 43_000, "ended": "exited",
        });
        crate::sim::write("/var/lib/rungpu/history", format!("{line}\n"));
        let train = job(sim, "leases", "ann", "train", "--gpus 0 --time 25h sleep 600");
        sh("rungpuctl reserve 1 --for bob --from 25h --time 1d; rungpuctl drain 2 --reason fan");

        // A column is two hours, and the window is shifted by half of one.
        let window = format!("--since {} --until {}", now - 25 * 3600, now + 71 * 3600);
        let picture = sh(&format!("COLUMNS=52 {} rungpuctl timeline {window}", super::by("cy")));
        let rows = Vec::from_iter(picture.lines().skip(2).take(4));
        assert_eq!(
            rows,
            [
                "0   cy\\u{1-.....ann===========......................",
                "1   .........................bob##########..........",
                "2   ............xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx",
                "                ^ now",
            ],
            "{picture}"
        );
        assert!(picture.contains("drained (fan)"), "{picture}");
        let kinds = |gpu: usize| {
            let spans = json_of("rungpuctl timeline --json")["gpus"][gpu]["spans"].clone();
            Vec::from_iter(spans.as_array().unwrap().iter().map(|span| span["kind"].to_string())).join(" ")
        };
        assert_eq!([kinds(0), kinds(1)], [r#""ended" "running""#, r#""reserved""#]);
        run(&mut command("rungpuctl timeline --since 2099-01-02 --until 2099-01-01")).refusal(&["before --until"]);
        stop(train);
        wait_until("it has ended", || kinds(0) == r#""ended" "ended""#);
    });
}
