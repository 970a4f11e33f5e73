//! `rungpuctl explain`: what a container would get, and why. It changes nothing.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::CWD;
use serde_json::{Value, json};

use super::table::Table;
use crate::command::allocate::{self, Holder, Way};
use crate::command::request;
use crate::config::{Config, Loaded};
use crate::container::{self, Rootfs};
use crate::format::elf::Abi;
use crate::format::text::OneLine;
use crate::host::nodes::Nodes;
use crate::host::{Device, Host, kernel};
use crate::lease::Life;
use crate::oci::bundle::{Bundle, SPEC_NAME};
use crate::oci::grant::Mode;
use crate::plan::{self, Access, Action, Image, Inputs, Step, table};
use crate::request::{Capabilities, Request};
use crate::tree::Node;

#[derive(clap::Args)]
pub struct Args {
    /// The bundle's directory. Without it, the image is taken to be an empty one
    #[arg(required_unless_present = "env")]
    bundle: Option<PathBuf>,
    /// A variable of the container, beside those in the bundle
    #[arg(short, long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, loaded: &Loaded) -> Result<()> {
    let mut bundle = match &args.bundle {
        Some(dir) => Bundle::open(dir, Path::new(SPEC_NAME))?,
        None => Bundle::bare(Path::new("")),
    };
    bundle.revoke()?;
    bundle.add_variables(&args.env)?;
    let report = match request::read(&bundle, loaded, Mode::Plain)? {
        Some((request, config)) => report(&bundle, args.bundle.is_some(), request, config)?,
        None => json!({"requested": false}),
    };
    if args.json { super::print_json(&report) } else { super::print(&text(&report)) }
}

fn report(
    bundle: &Bundle,
    has_image: bool,
    mut request: Request,
    config: &Config,
) -> Result<Value> {
    let config = &config.without_loading();
    let host = request::host_for(config, &mut request, false)?;
    let (devices, _) = allocate::for_container(
        &request,
        &host,
        config,
        bundle,
        Holder::container(Way::Preview, bundle, "", Life::ours()?),
    )?;
    let nodes = Nodes::preview(&plan::needs(&request, &devices), config)?;

    let rootfs = has_image
        .then(|| anyhow::Ok(Rootfs::new(Node::at(CWD, bundle.rootfs()?)?, bundle)))
        .transpose()?;
    let cache_file = rootfs.as_ref().map(container::cache_file).transpose()?.unwrap_or_default();
    let image = match &rootfs {
        Some(rootfs) => container::read_image(rootfs, &cache_file, request.capabilities)?,
        None => Image {
            libdirs: vec![(Abi::NATIVE, "/usr/lib64".into())],
            link_dir: "/usr/lib/rungpu".into(),
            ..Image::default()
        },
    };
    let module_files = &kernel::status_files();
    let inputs = Inputs {
        request: &request,
        host: &host,
        config,
        devices: &devices,
        nodes: &nodes,
        module_files,
    };
    let libcuda = libcuda(&inputs, &image, bundle, rootfs.as_ref());
    let mut steps = plan::steps(&inputs, image);
    steps.retain(|step| !matches!(&step.action, Action::Bind { source, .. } if step.optional && !source.exists()));

    let requirements = request.requirements.iter().map(|requirement| {
        let holds_by = plan::holds_by(requirement, &host, devices.first().copied());
        json!({"variable": requirement.origin, "holds_by": holds_by})
    });
    let gpu = |device: &Device| json!({"index": device.to_string(), "uuid": device.uuid(), "model": device.model()});
    Ok(json!({
        "requested": true,
        "origin": if request.claim.count.is_some() { "RUNGPU_COUNT" } else { request.origin },
        "gpus": devices.iter().map(gpu).collect::<Value>(),
        "hold": config.allocator.hold_for(&request)?.name(),
        "capabilities": request.capabilities.to_string(),
        "requirements": requirements.collect::<Value>(),
        "libcuda": libcuda,
        "steps": steps.iter().map(|step| step_as_json(step, &request, &host)).collect::<Value>(),
    }))
}

/// Which one the loader takes, unless a program has an RPATH of its own.
fn libcuda(inputs: &Inputs, image: &Image, bundle: &Bundle, rootfs: Option<&Rootfs>) -> Value {
    let verdict = |from: &str, why: String| json!({"from": from, "why": why});
    let libdir = image.libdir(Abi::NATIVE);
    let named = bundle
        .asker()
        .env
        .filled("LD_LIBRARY_PATH")
        .unwrap_or_default()
        .split([':', ';'])
        .map(Path::new);
    let has_one = |dir: &&Path| {
        rootfs
            .is_some_and(|rootfs| matches!(rootfs.tree.file(dir.join("libcuda.so.1")), Ok(Some(_))))
    };
    if let Some(dir) = named.take_while(|dir| *dir != libdir).find(has_one) {
        return verdict(
            "image",
            format!(
                "LD_LIBRARY_PATH names {}, which comes before all that rungpu does",
                dir.display()
            ),
        );
    }
    let hosts = format!("the driver {}", inputs.host.driver);
    match image.compat.as_ref().map(|compat| (compat, plan::compat_obstacle(inputs, compat))) {
        _ if !inputs.request.capabilities.has_any(Capabilities::CUDA) => {
            verdict("none", "it takes the capability compute or video".into())
        }
        Some((compat, None)) => verdict(
            "compat",
            format!(
                "{} in {} is newer than {hosts}, and works with it",
                compat.version,
                compat.dir.display()
            ),
        ),
        Some((compat, Some(why))) => verdict(
            "host",
            format!("{hosts}; not {} in {}, since {why}", compat.version, compat.dir.display()),
        ),
        None => verdict("host", hosts),
    }
}

fn step_as_json(step: &Step, request: &Request, host: &Host) -> Value {
    let because = |given_to: Capabilities| match given_to.and(request.capabilities) {
        _ if given_to == Capabilities::ALL => "always".into(),
        Capabilities::NONE => "another library needs it".into(),
        some => some.to_string(),
    };
    let (action, source, why) = match &step.action {
        Action::Bind { source, access } => {
            let library =
                host.libraries.iter().find(|library| library.path == *source).map(table::given_to);
            let file = host
                .files
                .iter()
                .find(|file| file.path == *source)
                .map(|file| table::place_of(file).0);
            (
                if *access == Access::Device { "device" } else { "mount" },
                Some(source),
                library.or(file).map(because),
            )
        }
        Action::Link { points_to, .. } => ("link", Some(points_to), None),
        Action::Write(_) => ("write", None, None),
        Action::Tmpfs => ("tmpfs", None, None),
    };
    json!({"action": action, "path": step.path.to_string_lossy(), "source": source.map(|path| path.to_string_lossy()), "why": why})
}

fn text(report: &Value) -> String {
    let at = |value: &Value, pointer| {
        OneLine(value.pointer(pointer).and_then(Value::as_str).unwrap_or("")).to_string()
    };
    let items = |key| report.get(key).and_then(Value::as_array).into_iter().flatten();
    if report.get("requested") == Some(&false.into()) {
        return "It asks for no GPU, and gets nothing: set NVIDIA_VISIBLE_DEVICES or \
                RUNGPU_COUNT.\n"
            .into();
    }
    let mut text =
        format!("Asked by:     {}, to be held as {}\n", at(report, "/origin"), at(report, "/hold"));
    text.extend(items("gpus").map(|gpu| {
        format!("GPU:          {} {} {}\n", at(gpu, "/index"), at(gpu, "/model"), at(gpu, "/uuid"))
    }));
    text += &format!("Capabilities: {}\n", at(report, "/capabilities"));
    text.extend(items("requirements").map(|r| {
        format!("Requirement:  {} holds by {}\n", at(r, "/variable"), at(r, "/holds_by"))
    }));
    text += &format!(
        "libcuda:      {}: {}\n\n",
        at(report, "/libcuda/from"),
        at(report, "/libcuda/why")
    );
    let mut table = Table::new(["STEP", "IN THE CONTAINER", "WHY"]);
    for step in items("steps").filter(|step| at(step, "/action") != "link") {
        table.row([&at(step, "/action"), &at(step, "/path"), &at(step, "/why")]);
    }
    text + &table.render() + "\n--json also has the links, and where each file comes from.\n"
}
