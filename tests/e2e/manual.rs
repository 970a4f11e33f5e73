//! The commands in the documentation work as they are printed.

use serde_json::json;

use crate::sim::engines::{self, IMAGE, IMAGE_FILE};
use crate::sim::people::{self, by};
use crate::sim::schedulers::login;
use crate::sim::schedulers::slurm::{Cluster, DOCKER_HOST, Release};
use crate::sim::{Cgroups, Host, Sim, Way, assert_has, command, fence, run, sh, wait_until, write};

/// What the pages take for granted. Building and installing are left to `make test-packages` and
/// `make test-boot`.
const PRELUDE: &str = r#"
sudo() { if [ "$2" = setup ]; then yes | "$@"; else "$@"; fi; }
make() { :; }
apt() { :; }
usermod() { :; }
systemctl() {
    [ "$2" = docker ] || return 0
    kill -HUP $(cat /run/docker.pid)
    until docker info | grep -q rungpu; do sleep 0.1; done
}
"#;

/// The text beneath a heading, up to the next one that is not beneath it. `#` is the whole page.
pub fn section(page: &str, heading: &str) -> String {
    let text = std::fs::read_to_string(page).unwrap();
    if heading == "#" {
        return text;
    }
    let (_, rest) = text.split_once(&format!("\n{heading}\n")).unwrap();
    let (level, _) = heading.split_once(' ').unwrap();
    rest.split("\n## ").next().unwrap().split(&format!("\n{level} ")).next().unwrap().into()
}

pub fn blocks(text: &str, kind: &str) -> Vec<String> {
    let opening = format!("```{kind}\n");
    text.split(&opening).skip(1).map(|block| block.split("```").next().unwrap().into()).collect()
}

fn commands(page: &str, heading: &str) -> String {
    PRELUDE.to_owned() + &blocks(&section(page, heading), "sh").concat()
}

fn install_shipped_files() {
    sh("mkdir -p /usr/share/rungpu; cp -r configs/* /usr/share/rungpu");
}

/// A host with the compat package, and with Docker and Podman, whose `debian` is our image.
fn with_engines(gpus: u32, install: fn(&Sim), part: impl FnOnce(&mut Sim)) {
    Host::with_gpus(gpus).cgroups(Cgroups::V1).run(|sim| {
        install(sim);
        sim.install_cuda("");
        engines::configure_podman();
        engines::add_nvidias_names();
        install_shipped_files();
        people::add();
        write("/etc/docker/daemon.json", "{}");
        let _daemon = engines::dockerd();
        sh(&format!("docker tag {IMAGE} debian; podman tag {IMAGE} debian"));
        part(sim);
    });
}

#[test]
fn the_readme_and_the_reference_run_from_top_to_bottom() {
    with_engines(8, engines::install, |sim| {
        sim.bundle()
            .twin("mine")
            .gpus("7")
            .env("RUNGPU_HOLD=monitor")
            .run_command(Way::Plain, "echo mine has $(gpus)");
        for (page, expected) in [
            ("README.md", &["This host is set up.", "GPU 0: NVIDIA A100", "mine has 7"][..]),
            ("docs/reference/engines.md", &["GPU 0: NVIDIA A100"]),
            ("docs/reference/sharing.md", &["is booked for bob"]),
            ("docs/reference/migrating.md", &["The runtime rungpu is not registered"]),
        ] {
            assert_has(
                &sh(&format!("cd /run/sim/bundles/mine\n{}", commands(page, "#"))),
                expected,
            );
            sh("docker ps --quiet | xargs -r docker rm --force");
        }
    });
}

#[test]
fn the_readmes_line_for_podman() {
    with_engines(1, engines::install, |_| {
        let readme = section("README.md", "#");
        let line = readme.split('`').find(|code| code.starts_with("podman run")).unwrap();
        sh("rungpuctl setup --yes");
        assert_has(&sh(line), &["GPU 0: NVIDIA A100"]);
    });
}

#[test]
fn the_guide_for_a_labs_admin() {
    Host::with_gpus(8).cgroups(Cgroups::Systemd).run(|sim| {
        sim.install_cuda("");
        fence::install(sim);
        let anns = format!("{} setsid -f", fence::login("ann"));
        sh(&format!("{anns} rungpuctl run --name train --count 1 sleep 600 >/dev/null 2>&1"));
        wait_until("her job runs", || sim.column("leases", "name") == "train");
        sim.occupy(7, 1);
        let page = "docs/lab-admin.md";
        assert_has(
            &sh(&commands(page, "#")),
            &[
                "train of ann goes on, but its quota ends it",
                "a login without a lease may open no GPU",
                "is booked for bob",
            ],
        );
        assert_eq!(sh(&format!("{} open-gpus", fence::login("ann"))), "none");

        let config = sh("cat /etc/rungpu/config.toml");
        let [exception] = &blocks(&section(page, "#"), "toml")[..] else { panic!() };
        sim.config(&config.replacen("[[quota]]", &format!("{exception}[[quota]]"), 1));
        sh("RUNGPU_OWNER=alice rungpuctl run --count 3 --time 14d true");
    });
}

#[test]
#[ignore = "downloads the engines: run `make test-engines`"]
fn the_guide_for_a_labs_user() {
    with_engines(4, engines::install_todays, |sim| {
        sh("rungpuctl setup --lab --yes");
        sh(&format!(
            "{} sh -ec 'podman load -qi {IMAGE_FILE}; podman tag {IMAGE} debian'",
            by("ann")
        ));
        for (name, script) in [
            (
                "python",
                r#"echo "python $* on $CUDA_VISIBLE_DEVICES"; [ "$1" != long.py ] || exec sleep 600"#,
            ),
            (
                "torchrun",
                r#"echo "torchrun on $(echo $CUDA_VISIBLE_DEVICES | tr , '\n' | wc -l) GPUs""#,
            ),
            ("pytest", r#"echo "pytest on $CUDA_VISIBLE_DEVICES""#),
        ] {
            write(format!("/usr/local/bin/{name}"), format!("#!/bin/sh\n{script}\n"));
            sh(&format!("chmod 755 /usr/local/bin/{name}"));
        }
        // A person takes longer between two commands than a job takes to start.
        let script = commands("docs/getting-a-gpu.md", "#").replace(
            "rungpuctl status long",
            "until grep -q python long.log; do sleep 0.1; done; rungpuctl status long",
        );
        let as_ann = |script: &str| run(command(&format!("{} sh -ec", by("ann"))).arg(script));
        assert_has(
            &as_ann(&script).success(),
            &[
                "python train.py on 0",
                "NVIDIA A100",
                "torchrun on 2 GPUs",
                "may run until",
                "pytest on",
            ],
        );
        wait_until("the sweep is over", || sim.column("leases", "name") == "long");
        assert_eq!(sh("cat /run/home/ann/0.*.log | grep -c '^python train.py 0'"), "3");

        let kernel = "jq -r '.argv | @sh' ~/.local/share/jupyter/kernels/gpu/kernel.json | sh";
        assert_has(
            &as_ann(kernel).success(),
            &["python -m ipykernel_launcher -f {connection_file} on "],
        );
    });
}

/// `holders` are the services that have leases in the end.
fn workstation(sim: &Sim, heading: &str, minor: &str, holders: &[&str]) {
    let _daemon = engines::dockerd();
    let text = section("docs/workstation.md", heading);
    let [install, start] = &blocks(&text, "sh")[..] else { panic!() };
    let compose = &blocks(&text, "yaml")[0];
    for image in compose.lines().filter_map(|line| line.trim().strip_prefix("image: ")) {
        sh(&format!("docker tag {IMAGE} {image}"));
    }
    write("/run/sim/home/compose.yaml", compose);
    write("/run/sim/home/python", "#!/bin/sh\necho python has $(gpus)\n");
    // The simulated host has no network.
    let offline = json!({
        "network_mode": "none", "ports": "PORTS", "stop_grace_period": "0s",
        "volumes": ["/bin/busybox:/bin/ls:ro"],
    });
    let pytorch = json!({"network_mode": "none", "volumes": ["./python:/bin/python"]});
    let services =
        json!({"services": {"ollama": offline, "jellyfin": offline, "pytorch": pytorch}});
    let services = services.to_string().replace("\"PORTS\"", " !reset [] ");
    write("/run/sim/home/compose.override.yaml", services);

    let said = sh(&format!("{PRELUDE}{install}cd /run/sim/home; chmod 755 python\n{start}"));
    assert_has(&said, &["This host is set up.", &format!("python has {minor}")]);
    for service in ["ollama", "jellyfin"] {
        assert_eq!(sh(&format!("docker exec home-{service}-1 gpus")), minor);
        let has_lease = sim.column("leases", "name").contains(service);
        assert_eq!(has_lease, holders.contains(&service), "{service}");
    }
    sh("cd /run/sim/home; docker compose down");
}

#[test]
#[ignore = "downloads the engines: run `make test-engines`"]
fn the_guide_for_a_workstation_with_compose() {
    Host::with_gpus(1).cgroups(Cgroups::V1).run(|sim| {
        engines::install_todays(sim);
        sim.install_cuda("");
        engines::add_nvidias_names();
        workstation(sim, "## With NVIDIA's GPU", "0", &["ollama", "jellyfin"]);
    });
    Host::with_amd(1).cgroups(Cgroups::V1).run(|sim| {
        engines::install_todays(sim);
        sh("ln -s rungpu /usr/local/bin/amd-container-runtime");
        workstation(sim, "## With AMD's GPU", "128", &["ollama"]);
    });
}

#[test]
#[ignore = "downloads the schedulers: run `make test-slurm`"]
fn the_guide_for_slurm() {
    Release::Current.host(4).run(|sim| {
        let page = "docs/clusters.md";
        crate::schedulers::prepare(sim);
        sim.install_cuda("");
        engines::configure_podman();
        install_shipped_files();
        let text = section(page, "### Set up the nodes");
        sim.config(&blocks(&text, "toml")[0]);
        let cluster = Cluster::start(sim, Release::Current, 1).with_docker();
        let in_use = sh("sed s,/usr/local/,/usr/, /etc/slurm/slurm.conf");
        assert_has(&in_use, &Vec::from_iter(blocks(&text, "text")[0].lines()));

        // The node's Docker has a socket of its own, and had rungpu as its default from the start.
        sh("rm /etc/slurm/oci.conf");
        assert_has(
            &sh(&commands(page, "### Set up the nodes")),
            &["as the default", "cannot ask Docker", "0 failed"],
        );
        let as_ann = |script: &str| run(login("ann", script).env("DOCKER_HOST", DOCKER_HOST));
        sh(&format!("{} docker tag {IMAGE} debian", cluster.on_node(1)));
        as_ann(&format!("podman load -qi {IMAGE_FILE}; podman tag {IMAGE} debian")).success();
        let listed = as_ann(&commands(page, "### Start containers in a job")).success();
        assert_eq!(listed.matches("NVIDIA A100").count(), 6, "{listed}");
    });
}

#[test]
fn the_guide_for_a_kubernetes_node() {
    Host::with_gpus(2).cgroups(Cgroups::V1).run(|sim| {
        engines::install(sim);
        sim.install_cuda("");
        engines::configure_containerd();
        assert_has(&sh(&commands("docs/clusters.md", "## Kubernetes")), &["0 failed"]);
        let _daemon = engines::containerd();
        let as_the_plugin_asks = crate::sim::cri::new().env("NVIDIA_VISIBLE_DEVICES", sim.uuid(1));
        let pod = crate::sim::cri::Pod::start("gpu-test", "rungpu");
        assert_eq!(pod.run("test", "gpus", as_the_plugin_asks).unwrap(), "1");
    });
}

#[test]
fn each_link_leads_to_a_file_and_a_heading() {
    let link = regex_lite::Regex::new(r"\]\(([^)#]*)#?([^)]*)\)").unwrap();
    let anchor = |line: &str| {
        let title = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    let pages = ["*.md", "docs/**/*.md"].into_iter().flat_map(|it| glob::glob(it).unwrap());
    for page in pages.map(Result::unwrap) {
        for found in link.captures_iter(&std::fs::read_to_string(&page).unwrap()) {
            let (_, [path, heading]) = found.extract();
            let target = if path.is_empty() { page.clone() } else { page.with_file_name(path) };
            assert!(target.exists(), "{page:?} links to {path}");
            let text = std::fs::read_to_string(&target).unwrap_or_default();
            let has_it = text.lines().any(|line| line.starts_with('#') && anchor(line) == heading);
            assert!(heading.is_empty() || has_it, "{page:?} links to {path}#{heading}");
        }
    }
}
