//! JupyterHub and the dev containers CLI, set up by the recipes in `docs/reference/engines.md`.

use serde_json::{Value, json};

use crate::manual::{blocks, section};
use crate::sim::engines::{self, Daemon, IMAGE};
use crate::sim::people::{self, by};
use crate::sim::{Host, LIBDIR, Sim, downloaded, sh, wait_until, write};

const TOKEN: &str = "only-for-this-test";

/// The first block of that kind under a heading.
fn recipe(heading: &str, kind: &str) -> String {
    blocks(&section("docs/reference/engines.md", &format!("## {heading}")), kind).remove(0)
}

/// A lab's server with two GPUs. Returns the directory of the two tools.
fn set_up_lab(sim: &Sim) -> String {
    engines::install_todays(sim);
    engines::add_nvidias_names();
    people::add();
    sim.config(include_str!("../../../configs/lab.toml"));
    sh("rungpuctl register docker --default");
    let dir = downloaded("frontends").expect("run `make test-engines`");
    dir.canonicalize().unwrap().display().to_string()
}

/// Each job as `owner:name`, sorted.
fn jobs(sim: &Sim) -> Vec<String> {
    let [owners, names] = ["owner", "name"].map(|field| sim.column("leases", field));
    let pairs = owners.split(' ').zip(names.split(' '));
    let mut jobs = Vec::from_iter(pairs.map(|(owner, name)| format!("{owner}:{name}")));
    jobs.sort();
    jobs
}

/// What the recipe leaves to the admin: logins, an image and a network. The servers run the hub's
/// own Python in the tests' image, and all of it talks over the sandbox's loopback.
fn rest_of_hubs_config(tools: &str) -> String {
    let libraries = ["libm.so.6", "libpthread.so.0", "librt.so.1", "libutil.so.1"];
    let paths = libraries.map(|name| format!("{LIBDIR}/{name}")).into_iter().chain([tools.into()]);
    let volumes =
        Value::from_iter(paths.map(|path| (path.clone(), json!({"bind": path, "mode": "ro"}))));
    format!(
        r#"
c.JupyterHub.ip = c.JupyterHub.hub_ip = c.DockerSpawner.ip = "127.0.0.1"
c.JupyterHub.authenticator_class = "null"
c.JupyterHub.services = [{{"name": "test", "api_token": "{TOKEN}"}}]
c.JupyterHub.load_roles = [{{"name": "admin", "services": ["test"]}}]
c.DockerSpawner.image = "{IMAGE}"
c.DockerSpawner.cmd = ["{tools}/bin/python", "-m", "jupyterhub.singleuser", "--allow-root"]
c.DockerSpawner.volumes = {volumes}
c.DockerSpawner.network_name = "host"
c.DockerSpawner.use_internal_ip = c.DockerSpawner.use_internal_hostname = True
c.DockerSpawner.pre_spawn_hook = lambda spawner: setattr(spawner, "port", 9000 + spawner.user.id)
c.DockerSpawner.http_timeout = 120
"#
    )
}

fn ask_hub(method: &str, path: &str) -> String {
    sh(&format!("curl -sS -X {method} -H 'Authorization: token {TOKEN}' 127.0.0.1:8000/{path}"))
}

/// Returns the last message of the page that the user watches meanwhile.
fn start_server(user: &str) -> String {
    ask_hub("POST", &format!("hub/api/users/{user}/server"));
    let events = ask_hub("GET", &format!("hub/api/users/{user}/server/progress"));
    events.lines().last().unwrap().to_owned()
}

#[test]
#[ignore = "downloads JupyterHub: run `make test-engines`"]
fn jupyterhub_gives_each_user_a_gpu_under_their_own_name() {
    Host::with_gpus(2).run(|sim| {
        let tools = set_up_lab(sim);
        let _docker = engines::dockerd();
        let config = format!("{}{}", recipe("JupyterHub", "python"), rest_of_hubs_config(&tools));
        write("/run/sim/hub/jupyterhub_config.py", config);
        write("/etc/hosts", "127.0.0.1 localhost jupyter-ann jupyter-bob jupyter-cy\n");
        let _hub = Daemon::start(
            &format!("env --chdir=/run/sim/hub PATH={tools}/bin:/usr/bin jupyterhub"),
            "curl -sf 127.0.0.1:8000/hub/api",
        );
        for user in ["ann", "bob", "cy"] {
            ask_hub("POST", &format!("hub/api/users/{user}"));
        }

        for (user, gpu) in [("ann", "0"), ("bob", "1")] {
            let page = start_server(user);
            assert!(page.contains("Server ready"), "{page}");
            assert!(ask_hub("GET", &format!("user/{user}/api/status")).contains("kernels"));
            assert_eq!(sh(&format!("docker exec jupyter-{user} gpus")), gpu);
        }
        assert_eq!(jobs(sim), ["ann:jupyter-ann", "bob:jupyter-bob"]);
        let page = start_server("cy");
        assert!(page.contains("Spawn failed") && page.contains("jupyter-ann of ann"), "{page}");

        ask_hub("DELETE", "hub/api/users/ann/server");
        wait_until("its GPU is free", || sim.states() == "free held");
        let page = start_server("cy");
        assert!(page.contains("Server ready"), "{page}");
        assert_eq!(sh("docker exec jupyter-cy gpus"), "0");
        assert_eq!(jobs(sim), ["bob:jupyter-bob", "cy:jupyter-cy"]);
    });
}

#[test]
#[ignore = "downloads the dev containers CLI: run `make test-engines`"]
fn a_dev_container_gets_a_gpu_of_its_own() {
    Host::with_gpus(2).run(|sim| {
        let tools = set_up_lab(sim);
        sim.install_cuda("");
        sh("rungpuctl setup --yes");
        let _docker = engines::dockerd();
        // Like Debian's, this image asks for no GPU itself.
        sh(&format!(
            "docker run --name base --runtime runc --network none {IMAGE} \
                 sh -c 'echo root:x:0:0::/:/bin/sh >/etc/passwd'
             docker export base | docker import -c 'ENV PATH=/bin' - debian"
        ));
        // The checkout may be in a home that the sandbox's users cannot enter.
        sh(&format!("mkdir /run/sim/tools; mount --bind {tools} /run/sim/tools"));

        let open = |user: &str, project: &Value| {
            let mut project = project.clone();
            project["runArgs"] = json!(["--network=none", format!("--name={user}-project")]);
            write(format!("/run/home/{user}/.devcontainer/devcontainer.json"), project.to_string());
            let cli = format!("{} PATH=/run/sim/tools/bin:/usr/bin devcontainer", by(user));
            // With a fresh copy of its list of withdrawn features, it fetches nothing.
            write(format!("/tmp/devcontainercli-{user}/control-manifest.json"), "{}");
            sh(&format!("chown -R {user} /tmp/devcontainercli-{user}"));
            let log = sh(&format!("{cli} up --workspace-folder . 2>&1"));
            assert!(log.contains("--gpus all") && !log.contains("Failed to fetch"), "{log}");
            sh(&format!("{cli} exec --workspace-folder . gpus"))
        };
        let mut project: Value = serde_json::from_str(&recipe("Dev containers", "json")).unwrap();
        sim.config("[allocator]\nfind-owner = true");
        assert_eq!(open("ann", &project), "0");

        sim.config(include_str!("../../../configs/lab.toml"));
        project.as_object_mut().unwrap().remove("containerEnv").unwrap();
        assert_eq!(open("bob", &project), "1");
        assert_eq!(jobs(sim), ["ann:ann-project", "bob:bob-project"]);
    });
}
