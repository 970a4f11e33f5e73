//! What `register` does to files. The unit tests cover what it writes into them.

use std::fs;

use serde_json::Value;

use crate::sim::engines;
use crate::sim::{Host, as_user, command, link, run, sh, write};

#[test]
fn the_link_the_owner_and_the_mode_survive_and_a_dry_run_changes_nothing() {
    Host::without_driver().run(|_| {
        let old = "{\r\n  \"data-root\": \"/data\"\r\n}\r\n";
        write("/run/real.json", old);
        link("/etc/docker/daemon.json", "../../run/real.json");
        sh("chown 12:34 /run/real.json; chmod 640 /run/real.json");
        let diff = sh("rungpuctl register docker --dry-run");
        assert!(
            diff.starts_with("--- /etc/docker/daemon.json\n")
                && diff.contains("+      \"path\": \"/usr/local/bin/rungpu\""),
            "{diff}"
        );
        assert_eq!(fs::read_to_string("/run/real.json").unwrap(), old);

        let said = sh("rungpuctl register docker --default");
        assert!(
            said.contains("\n    systemctl reload docker\n")
                && said.contains("\n    docker run --rm --runtime rungpu"),
            "{said}"
        );
        let written = sh("stat -c '%u %g %a %i' /run/real.json");
        assert!(written.starts_with("12 34 640 ") && sh("cat /run/real.json").contains("rungpu"));
        assert!(sh("rungpuctl register docker").contains("Nothing was changed"));
        assert_eq!(sh("stat -c '%u %g %a %i' /run/real.json"), written);
        sh("rungpuctl unregister docker; test -L /etc/docker/daemon.json");
        assert_eq!(fs::read_to_string("/run/real.json").unwrap(), old);
    });
}

#[test]
fn a_missing_file_is_made_for_root_or_for_the_user_and_removed_again() {
    Host::without_driver().run(|_| {
        sh("rm -rf /etc/containerd /etc/crio /etc/containers /usr/share/containers");
        for (user, base) in
            [(String::new(), "/etc"), (as_user(1000, None), "/run/user/1000/.config")]
        {
            for (engine, file) in [
                ("containerd", "containerd/config.toml"),
                ("crio", "crio/crio.conf.d/99-rungpu.conf"),
                ("podman", "containers/containers.conf"),
            ] {
                let path = format!("{base}/{file}");
                sh(&format!("{user} rungpuctl register {engine} --default; grep -q rungpu {path}"));
                sh(&format!("{user} rungpuctl unregister {engine}; test ! -e {path}"));
            }
        }
    });
}

#[test]
fn a_file_that_cannot_be_parsed_is_left_alone() {
    Host::without_driver().run(|_| {
        write("/run/daemon.json", "{\n// mine\n}");
        let register = run(&mut command("rungpuctl register docker --config /run/daemon.json"));
        register.refusal(&["/run/daemon.json was left alone", "line 2"]);
        assert_eq!(sh("cat /run/daemon.json"), "{\n// mine\n}");
    });
}

#[test]
fn json_says_whether_anything_changed_and_unregister_says_what_it_removed() {
    Host::without_driver().run(|_| {
        write("/etc/docker/daemon.json", r#"{"default-runtime": "runc"}"#);
        let outcome = |line: &str| -> Value {
            serde_json::from_str(&sh(&format!("rungpuctl {line} docker --json"))).unwrap()
        };
        for (line, changed) in [
            ("register --dry-run", true),
            ("register", true),
            ("register", false),
            ("unregister", true),
            ("unregister", false),
            ("register --default", true),
        ] {
            let outcome = outcome(line);
            let files = Vec::from_iter(changed.then_some("/etc/docker/daemon.json"));
            assert_eq!((&outcome["changed"], &outcome["files"]), (&changed.into(), &files.into()));
        }
        let said = sh("rungpuctl unregister docker");
        for part in [
            "Removed the runtime rungpu from /etc/docker/daemon.json.",
            "The default runtime in /etc/docker/daemon.json is runc again.",
            "cannot be started or restarted",
        ] {
            assert!(said.contains(part), "{said}");
        }
    });
}

#[test]
fn a_flag_in_dockers_unit_that_would_conflict_is_named() {
    Host::without_driver().run(|sim| {
        engines::install(sim);
        let unit = "/etc/systemd/system/docker.service.d/override.conf";
        let (flag, register) = ("--default-runtime=runc", "rungpuctl register docker --default");
        write(unit, format!("[Service]\nExecStart=\nExecStart=/usr/bin/dockerd \\\n  {flag}\n"));
        run(&mut command(register)).refusal(&[unit, "--default-runtime"]);
        sh(&format!("test ! -e /etc/docker/daemon.json; rm {unit}; {register}"));
        super::fails_with(&format!("dockerd {flag}"), "both as a flag and in the configuration");
    });
}

#[test]
fn if_one_of_two_files_cannot_be_written_neither_changes() {
    Host::without_driver().run(|_| {
        let main = "/etc/containerd/config.toml";
        write(main, "version = 3\n");
        sh(&format!("mount --bind -o ro {main} {main}"));
        let drop_in = "/etc/containerd/conf.d/gpu.toml";
        run(&mut command(&format!("rungpuctl register containerd --config {drop_in}")))
            .refusal(&[&format!("cannot write {main}")]);
        assert_eq!(sh("find /etc/containerd -type f"), main);
    });
}

/// Podman 6 reads only the first `containers.conf` that it finds.
#[test]
fn no_containers_conf_is_made_that_would_hide_another() {
    Host::without_driver().run(|_| {
        sh("rm -rf /etc/containers");
        write("/usr/share/containers/containers.conf", "[engine]\nevents_logger = 'file'\n");
        for (user, base) in
            [(String::new(), "/etc"), (as_user(1000, None), "/run/user/1000/.config")]
        {
            let files = format!("find {base}/containers -type f");
            sh(&format!("{user} rungpuctl register podman --default"));
            assert_eq!(sh(&files), format!("{base}/containers/containers.conf.d/99-rungpu.conf"));
            write(format!("{base}/containers/containers.conf"), "");
            assert!(
                sh(&format!("{user} rungpuctl register podman")).contains("Nothing was changed")
            );
            sh(&format!("{user} rungpuctl unregister podman"));
            assert_eq!(sh(&files), format!("{base}/containers/containers.conf"));
        }
    });
}

#[test]
fn the_shipped_examples_are_what_register_writes() {
    Host::without_driver().run(|_| {
        sh("rm -rf /etc/containers /usr/share/containers $(command -v crun)");
        for (engine, name) in [
            ("docker", "docker.json"),
            ("containerd", "containerd.toml"),
            ("crio", "crio.conf"),
            ("podman", "podman.conf"),
        ] {
            sh(&format!(
                "rungpuctl register {engine} --config /run/{name}; diff /run/{name} configs/{name}"
            ));
        }
    });
}
