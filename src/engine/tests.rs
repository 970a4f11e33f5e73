use std::fs;

use proptest::prelude::*;

use super::containerd::Plugin;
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

const SAMPLES: &[(Engine, &str, &str)] = &[
    (Engine::Docker, "daemon.json", r#"{"default-runtime": "from-a-flag"}"#),
    (Engine::Docker, "daemon.json", r#"{"debug":true, "runtimes":{"a":{"path":"/a"}}}"#),
    (Engine::Docker, "daemon.json", "{\n    \"runtimes\": {\n    },\n    \"debug\": true\n}\n"),
    (Engine::Docker, "daemon.json", "{\n \"runtimes\": null\n}\n"),
    (Engine::Containerd, "config.toml", "disabled_plugins = []\n\n#root = \"/r\"\n#[grpc]\n\n\n"),
    (Engine::Containerd, "config.toml", "version = 4\nb.x = 1\na = 2\nb.y = 3\n[[c]]\n[[c]]\n"),
    (
        Engine::Containerd,
        "config.toml",
        "version = 3\n[plugins.'io.containerd.cri.v1.runtime']\ncontainerd = { runtimes = { runc = \
         { runtime_type = 'io.containerd.runc.v2' } } } # inline\n",
    ),
    (Engine::Containerd, "config.toml.tmpl", "{{ template \"base\" . }}\n\n[a]\n# b\n"),
    (
        Engine::Podman,
        "containers.conf",
        "engine.runtimes.kata = [\n  '/k', # mine\n]\n[network]\n#a = 1\n",
    ),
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

/// A directory of config files.
struct Dir(tempfile::TempDir);

impl Dir {
    fn with(files: &[(&str, &str)]) -> Self {
        let dir = Self(tempfile::tempdir().unwrap());
        files.iter().for_each(|(name, text)| dir.write(name, text));
        dir
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        rungpu_linux::file::save(&self.path(name), text.as_bytes()).unwrap();
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    fn toml(&self, name: &str, keys: &[&str]) -> toml::Value {
        keys.iter().fold(toml(&self.text(name)), |value, key| value[*key].clone())
    }

    fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.text("daemon.json")).unwrap()
    }

    fn register(&self, engine: Engine, name: &str, how: Registration) -> Result<Edited> {
        let edited = engine.register(&self.path(name), &how)?;
        saved::apply(&edited.changes).map(|()| edited)
    }

    fn refusal(&self, engine: Engine, name: &str, how: Registration) -> String {
        format!("{:#}", self.register(engine, name, how).err().expect("it was not refused"))
    }

    fn unregister(&self, engine: Engine, name: &str, runtime: &str) -> Edited {
        let edited = engine.unregister(&self.path(name), runtime).unwrap();
        saved::apply(&edited.changes).unwrap();
        edited
    }
}

const PLAIN: Registration = Registration {
    name: NAME,
    as_default: false,
    enable_cdi: false,
    drop_in: None,
    live: None,
    has_containerd_2: || false,
    shim_over: &|program| format!("/over/{}/rungpu", program.trim_start_matches('/')),
    is_shim: &|program| program.starts_with("/over/"),
};
const AS_DEFAULT: Registration = Registration { as_default: true, ..PLAIN };
const AS_NVIDIA: Registration = Registration { name: "nvidia", ..PLAIN };

fn toml(text: &str) -> toml::Value {
    toml::Value::Table(toml::from_str(text).unwrap())
}

#[test]
fn docker_gets_the_default_runtimes_program_and_arguments() {
    let dir = Dir::with(&[("daemon.json", DOCKER)]);
    dir.register(Engine::Docker, "daemon.json", AS_DEFAULT).unwrap();
    let ours = serde_json::json!({
        "path": "/over/opt/crun/rungpu", "runtimeArgs": ["--debug"], "previous-default": "fast",
    });
    assert_eq!(
        (&dir.json()["runtimes"][NAME], &dir.json()["default-runtime"]),
        (&ours, &NAME.into())
    );

    dir.write("daemon.json", &DOCKER.replace("/opt/crun", NVIDIAS_PROGRAM));
    dir.register(Engine::Docker, "daemon.json", PLAIN).unwrap();
    assert_eq!(dir.json()["runtimes"][NAME]["path"], "/over/runc/rungpu");
}

#[test]
fn a_key_that_docker_has_twice_is_refused_but_can_be_unregistered_from() {
    let twice = r#"{"runtimes": {"a": {"path": "/a"}}, "runtimes": {"b": {"path": "/b"}}}"#;
    let dir = Dir::with(&[("daemon.json", twice)]);
    assert!(dir.refusal(Engine::Docker, "daemon.json", PLAIN).contains("`runtimes` twice"));
    dir.write("daemon.json", &twice.replace(r#""/a"}"#, r#""/a"}, "rungpu": {"path": "/rungpu"}"#));
    dir.unregister(Engine::Docker, "daemon.json", NAME);
    assert_eq!(dir.text("daemon.json"), twice);
}

#[test]
fn containerd_gets_the_default_runtimes_settings() {
    let dir = Dir::with(&[("config.toml", CONTAINERD_2)]);
    let edited = dir.register(Engine::Containerd, "config.toml", PLAIN).unwrap();
    let expected = "runtime_type = 'io.containerd.runc.v2'
                    container_annotations = ['cdi.k8s.io/*']
                    options = { BinaryName = '/over/opt/crun/rungpu', SystemdCgroup = true }";
    assert_eq!(dir.toml("config.toml", &Plugin::V2.keys().runtime(NAME)), toml(expected));
    assert!(edited.notes[0].contains("systemd (SystemdCgroup = true)"));
}

#[test]
fn containerd_is_edited_in_the_files_own_version_and_gets_no_defaults() {
    for (text, plugin) in [
        ("root = '/r'", Plugin::V1),
        ("", Plugin::V2),
        ("version = 2", Plugin::V2),
        ("version = 3", Plugin::V3),
        ("version = 4", Plugin::V3),
    ] {
        let dir = Dir::with(&[("config.toml", text)]);
        let edited = dir.register(Engine::Containerd, "config.toml", PLAIN).unwrap();
        let plugins = dir.toml("config.toml", &["plugins"]);
        let table = plugins[plugin.name()].as_table().unwrap();
        assert_eq!((plugins.as_table().unwrap().len(), table.len()), (1, 1));
        assert_eq!(table["containerd"]["runtimes"].get("runc").is_some(), plugin < Plugin::V3);
        assert!(edited.notes[0].contains("cgroupfs"));
    }
}

/// For each engine, a file in which the runtime `nvidia` calls PROGRAM.
const WITH_NVIDIA: [(Engine, &str, &str); 4] = [
    (Engine::Docker, "daemon.json", r#"{"runtimes": {"nvidia": {"args": [], "path": "PROGRAM"}}}"#),
    (
        Engine::Containerd,
        "config.toml",
        "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.'nvidia'.options]\n\
         BinaryName = 'PROGRAM' # theirs\n",
    ),
    (Engine::Crio, "crio.conf", "[crio.runtime.runtimes.nvidia]\nruntime_path = 'PROGRAM'\n"),
    (Engine::Podman, "containers.conf", "[engine.runtimes]\nnvidia = ['PROGRAM']\n"),
];

#[test]
fn a_runtime_that_is_there_is_kept_and_only_made_to_call_the_shim() {
    for (engine, name, text) in WITH_NVIDIA {
        let dir = Dir::with(&[(name, &text.replace("PROGRAM", "/over/nvidia-container-runtime"))]);
        assert!(dir.register(engine, name, AS_NVIDIA).unwrap().changes.is_empty());

        let old = text.replace("PROGRAM", "/opt/nvidia-container-runtime");
        dir.write(name, &old);
        dir.register(engine, name, Registration { as_default: true, ..AS_NVIDIA }).unwrap();
        let programs = engine.registered_programs(&dir.path(name)).unwrap();
        assert!(programs.last().unwrap().starts_with("/over/"), "{programs:?}");
        assert!(dir.unregister(engine, name, "nvidia").is_handed_back);
        assert_eq!(dir.text(name), old);
    }
}

#[test]
fn an_unrelated_runtime_of_that_name_is_neither_taken_over_nor_removed() {
    for (engine, name, text) in WITH_NVIDIA {
        let dir = Dir::with(&[(name, &text.replace("PROGRAM", "/kata").replace("nvidia", "kata"))]);
        let error = dir.refusal(engine, name, Registration { name: "kata", ..PLAIN });
        assert!(error.contains("calls neither rungpu nor"), "{error}");
        assert!(engine.unregister(&dir.path(name), "kata").is_err());
    }
}

#[test]
fn the_default_never_goes_back_to_a_runtime_that_is_gone() {
    for &(engine, name, old) in SAMPLES.iter().filter(|sample| !sample.1.ends_with("tmpl")) {
        let dir = Dir::with(&[(name, old)]);
        dir.register(engine, name, AS_DEFAULT).unwrap();
        if dir.register(engine, name, Registration { name: "second", ..AS_DEFAULT }).is_ok() {
            dir.unregister(engine, name, NAME);
            dir.unregister(engine, name, "second");
            assert!(!dir.text(name).contains("\"rungpu\""), "{}", dir.text(name));
        } else {
            assert!(old.contains("# inline"), "{old}");
        }
    }
}

#[test]
fn a_default_that_the_user_has_removed_meanwhile_is_not_put_back() {
    let dir = Dir::with(&[("daemon.json", DOCKER), ("config.toml", CONTAINERD_2)]);
    for (engine, name, theirs) in
        [(Engine::Docker, "daemon.json", "\"fast\":"), (Engine::Containerd, "config.toml", ".fast")]
    {
        dir.register(engine, name, AS_DEFAULT).unwrap();
        dir.write(name, &dir.text(name).replace(theirs, &theirs.replace("fast", "renamed")));
        dir.unregister(engine, name, NAME);
    }
    assert_eq!(dir.json().get("default-runtime"), None);
    assert!(dir.text("config.toml").contains("\n#   default_runtime_name   =   'fast' # chosen"));
}

#[test]
fn what_the_user_writes_beneath_our_lines_survives_unregister() {
    let dir = Dir::with(&[("config.toml", "version = 3\n")]);
    dir.register(Engine::Containerd, "config.toml", PLAIN).unwrap();
    dir.write(
        "config.toml",
        &(dir.text("config.toml") + "# Mine.\nroot = '/r'\n[grpc]\nuid = 0\n"),
    );
    let edited = dir.unregister(Engine::Containerd, "config.toml", NAME);
    assert_eq!(dir.text("config.toml"), "version = 3\n# Mine.\n# root = '/r'\n[grpc]\nuid = 0\n");
    assert!(edited.notes[0].contains("are now comments"));

    dir.register(Engine::Podman, "containers.conf", PLAIN).unwrap();
    dir.write("containers.conf", &(dir.text("containers.conf") + "kata = ['/k']\n"));
    dir.unregister(Engine::Podman, "containers.conf", NAME);
    assert_eq!(dir.toml("containers.conf", &[]), toml("engine.runtimes.kata = ['/k']"));
}

/// The first release wrote its tables above the comments at the end of a file.
#[test]
fn a_registration_of_the_first_release_is_recognised_and_taken_back() {
    let registered = r#"version = 2

[plugins."io.containerd.grpc.v1.cri".containerd]
default_runtime_name = "rungpu" # before rungpuctl register: 'runc' # mine

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc] # added by rungpuctl register
runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.rungpu] # added by rungpuctl register
runtime_type = "io.containerd.runc.v2"
container_annotations = ["cdi.k8s.io/*"]

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.rungpu.options]
BinaryName = "/over/runc/rungpu"
#snapshotter = "zfs"
"#;
    let dir = Dir::with(&[("config.toml", registered)]);
    assert!(
        dir.register(Engine::Containerd, "config.toml", AS_DEFAULT).unwrap().changes.is_empty()
    );
    dir.unregister(Engine::Containerd, "config.toml", NAME);
    assert_eq!(
        dir.text("config.toml"),
        "version = 2\n\n[plugins.\"io.containerd.grpc.v1.cri\".containerd]\n\
         default_runtime_name = 'runc' # mine\n#snapshotter = \"zfs\"\n"
    );
}

#[test]
fn the_k3s_template_gets_a_block_at_its_end() {
    for (name, plugin) in [("config.toml.tmpl", Plugin::V2), ("config-v3.toml.tmpl", Plugin::V3)] {
        let dir = Dir::with(&[]);
        dir.register(Engine::Containerd, name, PLAIN).unwrap();
        let text = dir.text(name).replace("{{ .SystemdCgroup }}", "true");
        dir.write("rendered", &text.replace("{{ template \"base\" . }}", ""));
        assert_eq!(
            dir.toml("rendered", &plugin.keys().runtime(NAME))["options"],
            toml("BinaryName = '/over/runc/rungpu'\nSystemdCgroup = true")
        );
        let first = dir.text(name);
        dir.register(Engine::Containerd, name, Registration { name: "other", ..PLAIN }).unwrap();
        assert!(dir.unregister(Engine::Containerd, name, "absent").changes.is_empty());
        dir.unregister(Engine::Containerd, name, "other");
        assert_eq!(dir.text(name), first);
        dir.unregister(Engine::Containerd, name, NAME);
        assert!(!dir.path(name).exists());
    }
}

#[test]
fn a_table_that_a_k3s_template_has_is_never_repeated() {
    for spelling in ["nvidia", "\"nvidia\"", "'nvidia'", " nvidia "] {
        let text =
            format!("[plugins.x.runtimes.{spelling}.options]\n BinaryName = '/over/rungpu'\n");
        let dir = Dir::with(&[("config.toml.tmpl", &text)]);
        let edited = dir.register(Engine::Containerd, "config.toml.tmpl", AS_NVIDIA).unwrap();
        assert!(edited.changes.is_empty(), "{spelling}");
    }
    let error = Dir::with(&[]).refusal(Engine::Containerd, "config.toml.tmpl", AS_NVIDIA);
    assert!(error.contains("define the runtime nvidia themselves"), "{error}");
}

#[test]
fn a_generated_file_is_never_edited() {
    for (name, header, advice) in [
        ("config.toml", "# File generated by k3s. DO NOT EDIT.", "config.toml.tmpl"),
        ("config.toml", "# File generated by rke2.\nversion = 3", "config-v3.toml.tmpl"),
        ("agent/etc/containerd/config.toml", "version = 2", "config.toml.tmpl"),
        ("containerd.toml", "version = 2", "containerd-template.toml"),
        ("k0s.toml", "# k0s_managed=true\nversion = 2", "imports"),
    ] {
        let dir = Dir::with(&[(name, header), ("containerd-template.toml", "")]);
        let error = dir.refusal(Engine::Containerd, name, PLAIN);
        assert!(error.contains("writes it anew") && error.contains(advice), "{error}");
    }
}

#[test]
fn a_crio_drop_in_takes_the_monitor_from_the_files_before_it() {
    let (theirs, ours) = ("crio.conf.d/10-crio.conf", "crio.conf.d/99-rungpu.conf");
    let dir = Dir::with(&[(theirs, CRIO)]);
    dir.register(Engine::Crio, ours, AS_DEFAULT).unwrap();
    let expected = "default_runtime = 'rungpu'
                    [runtimes.rungpu]
                    runtime_path = '/over/opt/crun/rungpu'
                    monitor_path = '/usr/libexec/crio/conmon'
                    runtime_type = 'oci'";
    assert_eq!(dir.toml(ours, &["crio", "runtime"]), toml(expected));
    dir.unregister(Engine::Crio, ours, NAME);

    // The default is set where it has effect.
    dir.register(Engine::Crio, "crio.conf.d/05-early.conf", AS_DEFAULT).unwrap();
    assert_eq!(dir.toml(theirs, &["crio", "runtime", "default_runtime"]), NAME.into());
    dir.unregister(Engine::Crio, ours, NAME);
    assert_eq!(rungpu_linux::file::names(dir.path("crio.conf.d")), ["10-crio.conf"]);
    assert_eq!(dir.text(theirs), CRIO);
}

#[test]
fn a_file_that_cannot_be_parsed_is_named_with_its_line() {
    for (engine, text) in [
        (Engine::Docker, "{\n\"a\": 1,\n}"),
        (Engine::Podman, "[a]\n\nb = = 1"),
        (Engine::Containerd, "\n\n[x"),
    ] {
        let error = Dir::with(&[("f", text)]).refusal(engine, "f", PLAIN);
        assert!(error.contains("/f was left alone: ") && error.contains("line 3"), "{error}");
    }
}

/// Lines that may stand anywhere in a TOML file, and some that spoil it.
const TOML_LINES: &str = concat!(
    r"((version = [0-4]|plugins = (1|\{\})|engine\.runtimes = (\[\]|\{\})|runtime = 'é'|#.{0,3}|",
    r"\[\[?(plugins|engine|crio)(\.(cri|runtime|runtimes))?\]\]?|a = '''\n'''|",
    r"containerd\.runtimes\.runc\.options = 1|)\r?\n){0,6}",
);

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn registering_twice_changes_nothing_and_unregistering_gives_back_every_byte(
        (engine, name, text) in prop::sample::select(SAMPLES),
        mark in "\u{feff}?",
        line_ends in prop::collection::vec("\r?\n", 1..4),
        is_last_line_ended in any::<bool>(),
        defaults in prop::collection::vec(any::<bool>(), 1..3),
    ) {
        let lines = text.lines().zip(line_ends.iter().cycle());
        let text = String::from_iter(lines.flat_map(|(line, end)| [line, end]));
        let old = mark.clone() + if is_last_line_ended { &text } else { text.trim_end() };
        let dir = Dir::with(&[(name, &old)]);
        prop_assert!(dir.unregister(engine, name, NAME).changes.is_empty());
        for as_default in defaults {
            let how = Registration { as_default: as_default && !name.ends_with("tmpl"), ..PLAIN };
            dir.register(engine, name, how).unwrap();
            prop_assert!(dir.register(engine, name, how).unwrap().changes.is_empty());
        }
        let new = dir.text(name);
        prop_assert!(new.starts_with(&mark) && new.contains("/over/"));
        let is_all_crlf = |text: &str| !text.replace("\r\n", "").contains('\n');
        prop_assert!(!old.contains('\r') || !is_all_crlf(&old) || is_all_crlf(&new), "{:?}", new);
        dir.unregister(engine, name, NAME);
        prop_assert_eq!(dir.text(name), old, "from {:?}", new);
    }

    #[test]
    fn any_toml_is_refused_or_registered_in_and_given_back(
        engine in prop::sample::select(&[Engine::Containerd, Engine::Crio, Engine::Podman][..]),
        old in TOML_LINES,
    ) {
        let dir = Dir::with(&[("f", &old)]);
        if dir.register(engine, "f", PLAIN).is_ok() {
            prop_assert!(!engine.registered_programs(&dir.path("f")).unwrap().is_empty());
            dir.unregister(engine, "f", NAME);
        }
        let new = dir.text("f");
        // An inline table keeps the empty tables that were made in it.
        prop_assert!(new == old || old.contains("{}"), "{:?}", new);
    }

    #[test]
    fn a_comment_that_is_uncommented_later_is_in_the_table_that_it_was_in(
        (engine, name, text) in prop::sample::select(SAMPLES)
            .prop_filter("TOML", |sample| sample.1.contains(".conf") || sample.1.ends_with(".toml")),
        place in any::<prop::sample::Index>(),
    ) {
        let mut lines = Vec::from_iter(text.lines());
        lines.insert(place.index(lines.len() + 1), "#mine = 1");
        let old = lines.join("\n");
        let place_of = |text: &str| {
            let all = TomlText::parse(&text.replace("#mine", "mine")).ok()?.statements(&[]);
            all.into_iter().map(|statement| statement.keys).find(|keys| keys.ends_with(&["mine".into()]))
        };
        let dir = Dir::with(&[(name, &old)]);
        dir.register(engine, name, AS_DEFAULT).unwrap();
        prop_assert_eq!(place_of(&dir.text(name)), place_of(&old));
    }
}
