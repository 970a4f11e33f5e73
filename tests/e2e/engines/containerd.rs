//! containerd's config after `register`, as containerd itself reads it.

use toml::{Table, Value};

use crate::sim::engines;
use crate::sim::{Host, command, run, sh, write};

const MAIN: &str = "/etc/containerd/config.toml";
const V2: &str = "plugins.'io.containerd.grpc.v1.cri'";
const V3: &str = "plugins.'io.containerd.cri.v1.runtime'";
const SHIM: &str = "/usr/local/bin/rungpu";
const NVIDIAS: &str = "/usr/local/bin/nvidia-container-runtime";

/// The settings of the CRI plugin that containerd ends up with.
fn loaded(main: &str) -> Value {
    let dump: Table = sh(&format!("containerd --config {main} config dump")).parse().unwrap();
    let names = ["io.containerd.cri.v1.runtime", "io.containerd.grpc.v1.cri"];
    names.iter().find_map(|name| dump["plugins"].get(name)).unwrap().clone()
}

fn options(cri: &Value, runtime: &str) -> Value {
    let found = cri["containerd"]["runtimes"].get(runtime).and_then(|table| table.get("options"));
    found
        .unwrap_or_else(|| {
            panic!("no {runtime} in {}", sh("tail -n 99 $(find /etc/containerd -type f)"))
        })
        .clone()
}

fn runtime(plugin: &str, name: &str, program: &str) -> String {
    let table = format!("{plugin}.containerd.runtimes.{name}");
    format!(
        "[{table}]\nruntime_type = 'io.containerd.runc.v2'\n[{table}.options]\n\
         BinaryName = '{program}'\nSystemdCgroup = true\n"
    )
}

/// Registers in these files as the default, checks what containerd makes of it, and unregisters.
/// `check` gets containerd's settings before and after.
#[track_caller]
fn round_trip(files: &[(&str, String)], flags: &str, check: impl Fn(&Value, &Value)) {
    let all = "cd /etc/containerd; find . -type f | sort | xargs tail -v -n 999";
    sh("rm -rf /etc/containerd");
    files.iter().for_each(|(name, text)| write(format!("/etc/containerd/{name}"), text));
    let (text, before) = (sh(all), loaded(MAIN));
    let register = format!("rungpuctl register containerd --default {flags}");
    sh(&register);
    let (new_text, after) = (sh(all), loaded(MAIN));
    assert_eq!(options(&after, "rungpu")["BinaryName"].as_str(), Some(SHIM), "{new_text}");
    assert_eq!(after["containerd"]["default_runtime_name"].as_str(), Some("rungpu"), "{new_text}");
    for name in before["containerd"]["runtimes"].as_table().unwrap().keys() {
        assert!(after["containerd"]["runtimes"].get(name).is_some(), "{name} is lost:\n{new_text}");
    }
    check(&before, &after);
    assert!(sh(&register).contains("Nothing was changed"), "{new_text}");
    sh("rungpuctl unregister containerd");
    assert_eq!(sh(all), text, "from:\n{new_text}");
}

fn has_systemd_cgroups(_before: &Value, after: &Value) {
    assert_eq!(options(after, "rungpu")["SystemdCgroup"].as_bool(), Some(true));
}

/// What every release of containerd reads.
pub fn versions_1_and_2() {
    let main = |text: &str| ("config.toml", text.to_owned());
    let importing = "version = 2\nimports = ['/etc/containerd/conf.d/*.toml']\n";
    let runc = runtime(V2, "runc", "");
    for text in ["# Nothing.\n", "root = '/r'\n", "version = 2\n", &sh("containerd config default")]
    {
        round_trip(&[main(text)], "", |_, _| {});
    }

    let setting = format!("version = 2\n[{V2}]\nmax_container_log_line_size = 77\n");
    let keeps_setting = |_: &Value, after: &Value| {
        assert_eq!(after["max_container_log_line_size"].as_integer(), Some(77));
    };
    round_trip(&[main(importing), ("conf.d/log.toml", setting.clone())], "", keeps_setting);

    // As NVIDIA's tool leaves a host.
    let nvidias = format!(
        "{setting}[{V2}.containerd]\ndefault_runtime_name = 'nvidia'\n{runc}{}",
        runtime(V2, "nvidia", "/usr/bin/nvidia-container-runtime")
    );
    let files = [main(&format!("{importing}{runc}")), ("conf.d/99-nvidia.toml", nvidias)];
    round_trip(&files, "", has_systemd_cgroups);

    let drop_in = "--config /etc/containerd/conf.d/gpu.toml";
    round_trip(&[main(&format!("{setting}{runc}"))], drop_in, |before, after| {
        has_systemd_cgroups(before, after);
        keeps_setting(before, after);
    });
    round_trip(&[main("root = '/r'\n")], drop_in, |_, _| {});
    // A file that nothing imported stays so.
    let dormant = ("conf.d/old.toml", setting.replace("77", "1"));
    round_trip(&[main(&setting), dormant], drop_in, keeps_setting);

    write(MAIN, "disabled_plugins = []\n\n#root = \"/data\"\n");
    sh(&format!("rungpuctl register containerd; sed -i s/^#root/root/ {MAIN}"));
    sh("containerd config dump | grep -x 'root = ./data.'; rungpuctl unregister containerd");
    assert_eq!(sh(&format!("cat {MAIN}")), "disabled_plugins = []\n\nroot = \"/data\"");
}

/// What only containerd 2 reads.
pub fn version_3() {
    let main = |text: String| ("config.toml", text);
    let (importing, runc) = ("version = 3\nimports = ['conf.d/*.toml']\n", runtime(V3, "runc", ""));
    let drop_in = "--config /etc/containerd/conf.d/gpu.toml";
    round_trip(&[main(format!("{importing}{runc}"))], drop_in, has_systemd_cgroups);
    round_trip(&[main(format!("version = 3\n{runc}"))], drop_in, has_systemd_cgroups);

    let kata = runtime(V3, "kata", "/opt/kata");
    let default = format!("[{V3}.containerd]\ndefault_runtime_name = 'kata'\n{kata}");
    round_trip(
        &[main(format!("{importing}{runc}")), ("conf.d/z.toml", default)],
        drop_in,
        has_systemd_cgroups,
    );

    // A drop-in from before the upgrade, beside a main file with and without runtimes.
    let older =
        format!("version = 2\n{}{}", runtime(V2, "runc", ""), runtime(V2, "nvidia", NVIDIAS));
    for rest in ["", &runc] {
        let files = [main(format!("{importing}{rest}")), ("conf.d/99-nvidia.toml", older.clone())];
        round_trip(&files, "", has_systemd_cgroups);
    }
}

#[test]
fn containerd_1_loads_what_register_writes() {
    for newer in [false, true] {
        Host::without_driver().run(|sim| {
            engines::install(sim);
            if newer {
                engines::add_files_of("containerd");
            }
            versions_1_and_2();
        });
    }
}

#[test]
fn a_main_file_whose_tables_containerd_1_ignores_is_refused() {
    Host::without_driver().run(|_| {
        write(MAIN, runtime(V2, "runc", ""));
        run(&mut command("rungpuctl register containerd"))
            .refusal(&["put `version = 2` at its top"]);
    });
}

/// Writes the config as k3s does at its start: its own tables, within the template if there is one.
fn start_cluster(name: &str) -> String {
    let dir = format!("/var/lib/rancher/{name}/agent/etc/containerd");
    let base = format!(
        "# File generated by {name}. DO NOT EDIT.\nversion = 2\n{}{}",
        runtime(V2, "runc", ""),
        runtime(V2, "\"nvidia\"", NVIDIAS)
    );
    let template = std::fs::read_to_string(format!("{dir}/config.toml.tmpl"));
    let text =
        template.map_or(base.clone(), |text| text.replace("{{ template \"base\" . }}", &base));
    write(format!("{dir}/config.toml"), text.replace("{{ .SystemdCgroup }}", "true"));
    format!("{dir}/config.toml")
}

#[test]
fn k3s_and_rke2_get_a_template_and_keep_their_own_nvidia_runtime() {
    Host::without_driver().run(|sim| {
        engines::install(sim);
        engines::add_nvidias_names();
        let dockers = "disabled_plugins = [\"cri\"]";
        write(MAIN, dockers);
        for (name, restart) in [("k3s", "restart k3s"), ("rke2", "try-restart 'rke2-*'")] {
            sh("rm -rf /var/lib/rancher");
            let generated = start_cluster(name);
            let configure = "nvidia-ctk runtime configure --runtime=containerd";
            assert!(sh(configure).contains("Nothing was changed"));
            assert!(sh("rungpuctl register containerd").contains(restart));
            run(&mut command(&format!(
                "rungpuctl register containerd --name rungpu2 --config {generated}"
            )))
            .refusal(&[&format!("{generated}.tmpl")]);
            let cri = loaded(&start_cluster(name));
            assert_eq!(options(&cri, "rungpu")["BinaryName"].as_str(), Some(SHIM));
            assert_eq!(options(&cri, "nvidia")["BinaryName"].as_str(), Some(NVIDIAS));

            // The first release repeated the table `nvidia`, which stopped containerd.
            sh(&format!("sed -i s/runtimes.rungpu/runtimes.nvidia/ {generated}.tmpl"));
            super::fails_with(
                &format!("containerd -c {} config dump", start_cluster(name)),
                "runtimes.nvidia",
            );
            sh(configure);
            options(&loaded(&start_cluster(name)), "nvidia");
            assert_eq!(sh(&format!("cat {MAIN}")), dockers);
        }
        start_cluster("k3s");
        run(&mut command("rungpuctl register containerd")).refusal(&["both k3s and RKE2"]);
        sh(&format!(
            "rungpuctl register containerd --config {MAIN}; rungpuctl unregister containerd"
        ));
        assert_eq!(sh(&format!("cat {MAIN}")), dockers);
    });
}
