use proptest::prelude::*;

use super::*;

const NAME: &str = "rungpu";

const CONTAINERD_2: &str = r#"# Mine.
version = 2

[plugins."io.containerd.grpc.v1.cri".containerd]
  default_runtime_name   =   'fast' # chosen with care

  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.fast]
    runtime_type = "io.containerd.runc.v2"
    [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.fast.options]
      BinaryName = "/opt/crun" # ours
      SystemdCgroup = true

[plugins."io.containerd.grpc.v1.cri".registry]
  config_path = "/etc/certs.d"
# The end.
"#;
const DOCKER: &str = r#"{
	"storage-opts": [ "size=1.50G" ],
	"default-runtime": "fast",
	"runtimes": {
		"fast": { "path": "/opt/crun", "runtimeArgs": ["--debug"] }
	}
}
"#;
const CRIO: &str = r#"[crio.runtime]
default_runtime = "crun"

[crio.runtime.runtimes.crun]
runtime_path = "/opt/crun"
monitor_path = "/usr/libexec/crio/conmon"
"#;

const SAMPLES: [(Engine, &str, &str); 13] = [
    (Engine::Docker, "daemon.json", DOCKER),
    (Engine::Docker, "daemon.json", "{\n  \"data-root\": \"/d\"\n}\n"),
    (Engine::Containerd, "config.toml", CONTAINERD_2),
    (Engine::Containerd, "config.toml", ""),
    (Engine::Containerd, "config.toml", "# Nothing yet.\n"),
    (Engine::Containerd, "config.toml", "disabled_plugins = [\"cri\"]\n"),
    (Engine::Containerd, "config.toml", "version = 3\n[grpc]\nuid = 0\n"),
    (
        Engine::Containerd,
        "config.toml",
        "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\"]\ncontainerd.runtimes.runc = { \
         runtime_type = \"io.containerd.runc.v2\" }\n",
    ),
    (Engine::Crio, "crio.conf", CRIO),
    (Engine::Crio, "crio.conf.d/99-rungpu.conf", ""),
    (
        Engine::Podman,
        "containers.conf",
        "[containers]\n# a = 1\n\n[engine]\nruntime = \"crun\"\n\n[engine.runtimes]\n# b = \
         2\n[machine]\n",
    ),
    (Engine::Podman, "containers.conf", "[containers]\nlog_size_max = 9\n"),
    (Engine::Podman, "containers.conf", ""),
];

fn register_at(engine: Engine, path: &Path, text: &str, as_default: bool) -> Result<Edited> {
    engine.register(
        path,
        text,
        &Registration {
            name: NAME,
            as_default,
            shim_over: &|program| format!("shim over {program}"),
        },
    )
}

fn register(engine: Engine, name: &str, text: &str, as_default: bool) -> Result<String> {
    Ok(register_at(engine, &Path::new("/nowhere").join(name), text, as_default)?.text)
}

fn toml_at(text: &str, keys: &[&str]) -> toml::Value {
    let whole = toml::Value::Table(toml::from_str(text).unwrap());
    keys.iter().fold(whole, |value, key| value[*key].clone())
}

fn toml(text: &str) -> toml::Value {
    toml_at(text, &[])
}

#[test]
fn docker_gets_the_default_runtimes_program_and_arguments() {
    let new: serde_json::Value =
        serde_json::from_str(&register(Engine::Docker, "d", DOCKER, true).unwrap()).unwrap();
    let ours = serde_json::json!({
        "path": "shim over /opt/crun", "runtimeArgs": ["--debug"], "previous-default": "fast",
    });
    assert_eq!((&new["runtimes"]["rungpu"], &new["default-runtime"]), (&ours, &"rungpu".into()));
    let over_nvidias = register(
        Engine::Docker,
        "d",
        &DOCKER.replace("/opt/crun", "nvidia-container-runtime"),
        false,
    );
    assert!(over_nvidias.unwrap().contains("shim over runc"));
}

#[test]
fn containerd_gets_the_default_runtimes_settings() {
    let edited =
        register_at(Engine::Containerd, Path::new("/c.toml"), CONTAINERD_2, false).unwrap();
    let expected = "runtime_type = 'io.containerd.runc.v2'\ncontainer_annotations = \
                    ['cdi.k8s.io/*']
                    options = { BinaryName = 'shim over /opt/crun', SystemdCgroup = true }";
    assert_eq!(
        toml_at(&edited.text, &["plugins", containerd::PLUGINS[1], "containerd", "runtimes", NAME]),
        toml(expected)
    );
    assert!(edited.notes[0].contains("systemd (SystemdCgroup = true)"));
}

#[test]
fn containerd_is_edited_in_the_files_own_version_and_gets_no_defaults() {
    for (text, version) in [("root = '/r'", 1), ("", 2), ("version = 2", 2), ("version = 3", 3)] {
        let edited = register_at(Engine::Containerd, Path::new("/c.toml"), text, false).unwrap();
        let plugins = toml_at(&edited.text, &["plugins"]);
        let plugin = plugins[containerd::PLUGINS[version - 1]].as_table().unwrap();
        assert_eq!((plugins.as_table().unwrap().len(), plugin.len()), (1, 1));
        assert_eq!(plugin["containerd"]["runtimes"].get("runc").is_some(), version < 3);
        assert!(edited.notes[0].contains("cgroupfs"));
    }
}

#[test]
fn an_import_that_would_override_us_is_named_and_one_that_merges_is_read() {
    let dir = tempfile::tempdir().unwrap();
    let (main, import) = (dir.path().join("config.toml"), dir.path().join("mirrors.toml"));
    std::fs::write(&import, "[plugins.\"io.containerd.grpc.v1.cri\".registry.mirrors]\n").unwrap();
    let error = register_at(Engine::Containerd, &main, "version = 2\nimports = ['m*.toml']", false)
        .err()
        .unwrap();
    assert!(format!("{error:#}").ends_with(&format!("--config {}", import.display())), "{error:#}");

    std::fs::write(&import, CONTAINERD_2.replace(containerd::PLUGINS[1], containerd::PLUGINS[2]))
        .unwrap();
    let text = "version = 3\nimports = ['mirrors.toml']";
    assert!(
        register_at(Engine::Containerd, &main, text, false)
            .unwrap()
            .text
            .contains("SystemdCgroup = true")
    );
    assert!(register_at(Engine::Containerd, &main, text, true).is_err());
}

#[test]
fn the_k3s_template_gets_a_block_at_its_end() {
    for (name, old, plugin) in
        [("config.toml.tmpl", "", 1), ("config-v3.toml.tmpl", "{{ template \"base\" . }}\n[a]", 2)]
    {
        let new = register(Engine::Containerd, name, old, false).unwrap();
        let rendered =
            new.replace("{{ template \"base\" . }}", "").replace("{{ .SystemdCgroup }}", "true");
        let options = toml_at(
            &rendered,
            &["plugins", containerd::PLUGINS[plugin], "containerd", "runtimes", NAME, "options"],
        );
        assert_eq!(options, toml("BinaryName = 'shim over runc'\nSystemdCgroup = true"));
        assert_eq!(register(Engine::Containerd, name, &new, false).unwrap(), new);
        assert_eq!(Engine::Containerd.unregister(Path::new(name), &new, NAME).unwrap().text, old);
    }
    assert!(
        register(Engine::Containerd, "config.toml", "# File generated by k3s. DO NOT EDIT.", false)
            .is_err()
    );
}

#[test]
fn unregistering_from_k3s_takes_only_the_block_of_that_name() {
    let (engine, path) = (Engine::Containerd, Path::new("config.toml.tmpl"));
    let other = Registration { name: "other", as_default: false, shim_over: &str::to_owned };
    let first = engine.register(path, "", &other).unwrap().text;
    let both = register_at(engine, path, &first, false).unwrap().text;
    assert_ne!(both, first);
    assert_eq!(engine.unregister(path, &both, "absent").unwrap().text, both);
    assert_eq!(engine.unregister(path, &both, NAME).unwrap().text, first);
}

#[test]
fn a_crio_drop_in_takes_the_monitor_from_the_files_before_it() {
    let dir = tempfile::tempdir().unwrap();
    let drop_ins = dir.path().join("crio.conf.d");
    std::fs::create_dir(&drop_ins).unwrap();
    std::fs::write(drop_ins.join("10-crio.conf"), CRIO).unwrap();
    let new = register_at(Engine::Crio, &drop_ins.join("99-rungpu.conf"), "", true).unwrap().text;
    let expected = "default_runtime = 'rungpu'\n[runtimes.rungpu]\nruntime_path = 'shim over \
                    /opt/crun'
                    monitor_path = '/usr/libexec/crio/conmon'\nruntime_type = 'oci'";
    assert_eq!(toml_at(&new, &["crio", "runtime"]), toml(expected));
    assert!(register_at(Engine::Crio, &drop_ins.join("05-early.conf"), "", true).is_err());
}

#[test]
fn a_file_that_cannot_be_parsed_is_named_with_its_line() {
    for (engine, text) in [
        (Engine::Docker, "{\n\"a\": 1,\n}"),
        (Engine::Podman, "[a]\n\nb = = 1"),
        (Engine::Containerd, "\n\n[x"),
    ] {
        let error = format!("{:#}", register(engine, "f", text, false).unwrap_err());
        assert!(
            error.starts_with("/nowhere/f was left alone: ") && error.contains("line 3"),
            "{error}"
        );
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn registering_twice_changes_nothing_and_unregistering_gives_back_every_byte(
        (engine, name, text) in prop::sample::select(&SAMPLES[..]),
        (mark, line_end) in ("\u{feff}?", "\r?\n"),
        defaults in prop::collection::vec(any::<bool>(), 1..3),
    ) {
        let old = format!("{mark}{}", text.replace('\n', &line_end));
        let mut new = old.clone();
        for as_default in defaults {
            new = register(engine, name, &new, as_default).unwrap();
            prop_assert_eq!(&register(engine, name, &new, as_default).unwrap(), &new);
        }
        prop_assert!(new.starts_with(&mark) && new.contains("shim over"));
        prop_assert!(!old.contains('\r') || !new.replace("\r\n", "").contains('\n'));
        let restored = engine.unregister(Path::new(name), &new, NAME).unwrap().text;
        prop_assert_eq!(&restored, &old, "from {}", new);
        prop_assert_eq!(&engine.unregister(Path::new(name), &old, NAME).unwrap().text, &old);
    }
}
