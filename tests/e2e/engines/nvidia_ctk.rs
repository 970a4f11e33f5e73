//! `nvidia-ctk runtime configure` and `nvidia-ctk config`, as install guides and scripts call them.

use serde_json::Value;

use super::{CUDA, SEE};
use crate::sim::engines::{self, IMAGE};
use crate::sim::{Host, Way, command, run, sh, write};

const CONFIGURE: &str = "nvidia-ctk runtime configure";
const CONFIG: &str = "/etc/nvidia-container-runtime/config.toml";

#[test]
fn cdi_is_turned_on_beside_dockers_other_features() {
    Host::without_driver().run(|_| {
        engines::add_nvidias_names();
        write("/etc/docker/daemon.json", r#"{"features": {"buildkit": true, "cdi": false}}"#);
        let line = format!(
            "{CONFIGURE} --cdi.enabled --set-as-default=1 --drop-in-config= --runtime-path /bin/true"
        );
        assert!(sh(&line).contains("systemctl restart docker"));
        assert!(sh(&line).contains("Nothing was changed"));
        let settings: Value = serde_json::from_str(&sh("cat /etc/docker/daemon.json")).unwrap();
        let expected = serde_json::json!({
            "features": {"buildkit": true, "cdi": true},
            "runtimes": {"nvidia": {"path": "/bin/true"}}, "default-runtime": "nvidia",
        });
        assert_eq!(settings, expected);
    });
}

#[test]
fn containerd_gets_a_drop_in_with_cdi_and_the_settings_that_it_reports() {
    Host::without_driver().run(|sim| {
        engines::install(sim);
        engines::add_files_of("containerd");
        engines::add_nvidias_names();
        write("/etc/containerd/config.toml", "version = 2\nimports = [\n  '/none/*', # mine\n]\n");
        let line = format!(
            "{CONFIGURE} --runtime=containerd --config-source=command --enable-cdi \
             --drop-in-config=/etc/containerd/conf.d/99-nvidia.toml"
        );
        sh(&line);
        assert!(sh(&line).contains("Nothing was changed"));
        sh("containerd config dump >/run/dump; grep 'enable_cdi = true' /run/dump
            grep 'BinaryName = ./usr/local/bin/nvidia-container-runtime' /run/dump
            grep 'NoPivotRoot = false' /etc/containerd/conf.d/99-nvidia.toml");
        sh("rungpuctl unregister containerd --name nvidia");
        let left: toml::Table =
            "version = 2\nplugins.'io.containerd.grpc.v1.cri'.enable_cdi = true".parse().unwrap();
        let text = sh("cat /etc/containerd/conf.d/99-nvidia.toml");
        assert!(text.parse() == Ok(left) && !text.contains("\n#"), "{text}");

        sh(&format!(
            "{CONFIGURE} --runtime=crio --drop-in-config=/etc/crio/crio.conf.d/99-nvidia.toml"
        ));
        assert!(sh(&format!("{CONFIGURE} --runtime=crio")).contains("99-nvidia.toml. Nothing was"));
    });
}

#[test]
fn a_flag_that_cannot_be_honoured_is_refused_by_name() {
    Host::without_driver().run(|_| {
        engines::add_nvidias_names();
        sh("rm -rf /etc/docker /etc/containerd /etc/crio");
        for (flags, named) in [
            ("--drop-in-config=/etc/docker/x.json", "--drop-in-config"),
            ("--config-source=command", "--config-source"),
            ("--oci-hook-path=/run/x.json", "--oci-hook-path"),
            ("--config-mode=oci-hook --cdi.enabled", "--cdi.enabled"),
            ("--nvidia-runtime-name=runc", "reserves the name runc"),
            ("--runtime=containerd --drop-in-config=x.toml", "--drop-in-config"),
            ("--runtime=containerd --runtime-path=x", "--runtime-path"),
            ("--runtime=containerd --executable-path=/bin/false", "--executable-path"),
            ("--runtime=crio --config-source=command --executable-path=/bin/false", "/bin/false"),
            ("--runtime=crio --drop-in-config=/etc/crio/x.conf", "would not read /etc/crio/x.conf"),
        ] {
            run(&mut command(&format!("{CONFIGURE} {flags}"))).refusal(&[named]);
        }
        assert_eq!(sh("ls -d /etc/docker /etc/containerd /etc/crio 2>/dev/null || true"), "");
    });
}

#[test]
fn podman_runs_the_hook_of_the_oci_hook_mode() {
    super::podman::on_podman(|_| {
        engines::add_nvidias_names();
        let file = "/usr/share/containers/oci/hooks.d/oci-nvidia-hook.json";
        sh(&format!("{CONFIGURE} --config-mode=oci-hook --oci-hook-path={file}"));
        assert_eq!(sh(&format!("{CONFIGURE} --config-mode=oci-hook")), sh(&format!("cat {file}")));
        let seen = sh(&format!("podman run --rm -e NVIDIA_VISIBLE_DEVICES=0 {IMAGE} {SEE}"));
        assert_eq!(seen, format!("3 {CUDA}"));
    });
}

#[test]
fn the_default_file_takes_the_seds_of_install_guides() {
    Host::with_gpus(2).run(|sim| {
        engines::add_nvidias_names();
        sh(&format!("nvidia-ctk --quiet config --config-file={CONFIG} --in-place"));
        let before = sim.bundle().gpus("1").run(Way::Shim, "gpus");
        assert_eq!((&*before.stdout, &*before.stderr), ("1", ""));
        sh(&format!(
            "nvidia-ctk config -i --set nvidia-container-cli.no-cgroups
             sed -i -e 's/^#no-cgroups = false/no-cgroups = true/' -e '/^#swarm-resource/s/#//' \
             -e '/^#root/s/#//' -e '/envvar-when-unprivileged/s/^#\\(.*\\)true/\\1false/' \
             -e '/as-volume-mounts/s/^#\\(.*\\)false/\\1true/' {CONFIG}"
        ));
        let file: toml::Table = sh(&format!("cat {CONFIG}")).parse().unwrap();
        let cli = &file["nvidia-container-cli"];
        assert_eq!(
            (&cli["no-cgroups"], &cli["root"]),
            (&true.into(), &"/run/nvidia/driver".into())
        );
        assert_eq!(file["swarm-resource"].as_str(), Some("DOCKER_RESOURCE_GPU"));
        assert_eq!(file["accept-nvidia-visible-devices-as-volume-mounts"], true.into());
        assert_eq!(sim.bundle().gpus("1").output(Way::Shim, "gpus"), "none");
    });
}

#[test]
fn any_key_can_be_set_and_the_rest_of_the_file_stays() {
    Host::without_driver().run(|_| {
        engines::add_nvidias_names();
        let old =
            "\u{feff}# Mine.\r\n[nvidia-container-runtime]\r\n mode  = 'auto' # why\r\n#last\r\n";
        write(CONFIG, old);
        sh("nvidia-ctk config -i --set nvidia-container-runtime.mode=cdi \
            --set features.allow-ldconfig-from-container \
            --set features.allow-ldconfig-from-container=nil");
        let expected = old.replace("'auto'", "\"cdi\"") + "\r\n[features]\r\n";
        assert_eq!(std::fs::read_to_string(CONFIG).unwrap(), expected);

        let list = |items: &[&str]| toml::Value::from(items.to_vec());
        for (key, text, value) in [
            ("disable-require", "=1", true.into()),
            ("nvidia-ctk.path", "=/opt/ctk", "/opt/ctk".into()),
            ("nvidia-container-cli.user", "=root:video", "root:video".into()),
            ("nvidia-container-cli.environment", "=A=1,B=2", list(&["A=1", "B=2"])),
            ("nvidia-container-runtime.runtimes", "=crun:runc", list(&["crun", "runc"])),
            ("nvidia-container-runtime.modes.cdi.annotation-prefixes", "=", list(&[])),
            ("nvidia-container-runtime-hook.skip-mode-detection", "", true.into()),
        ] {
            let file: toml::Table =
                sh(&format!("nvidia-ctk config --set {key}{text}")).parse().unwrap();
            assert_eq!(key.split('.').fold(&file.into(), |at: &toml::Value, key| &at[key]), &value);
        }
        for setting in ["disable-require=maybe", "swarm-resource", "features=1"] {
            let line = format!("nvidia-ctk config -i --set nvidia-ctk.path=x --set {setting}");
            run(&mut command(&line)).refusal(&[setting]);
        }
        assert_eq!(std::fs::read_to_string(CONFIG).unwrap(), expected);
    });
}
