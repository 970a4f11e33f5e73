use super::*;
use crate::config::Config;
use crate::driver::Host;
use crate::gpu::{Gpu, Minor, Vendor};
use crate::makes::nvidia::nodes::Need;
use crate::makes::read;
use crate::request::{Container, Environment, Policy, Reading, Request};
use crate::version::Version;

fn request(capabilities: &str) -> Request {
    let env =
        ["NVIDIA_VISIBLE_DEVICES=1".into(), format!("NVIDIA_DRIVER_CAPABILITIES={capabilities}")];
    let container = Container { env: Environment::new(env), ..Container::default() };
    read(Vendor::Nvidia, &container, Reading::Plain, &Policy::default()).unwrap().unwrap()
}

fn host() -> Host {
    let library = |(stem, abi, needed): (&str, Abi, &[&str])| Library {
        path: format!("/host/{stem}.so.550.1").into(),
        name: format!("{stem}.so.550.1"),
        soname: format!("{stem}.so.1"),
        needed: needed.iter().map(ToString::to_string).collect(),
        abi,
        added: false,
        home: None,
    };
    let libraries: [(_, _, &[&str]); 5] = [
        ("libcuda", Abi::NATIVE, &[]),
        ("libcuda", Abi::I386, &[]),
        ("libnvidia-ml", Abi::NATIVE, &[]),
        ("libnvcuvid", Abi::NATIVE, &[]),
        ("libnvidia-ngx", Abi::NATIVE, &["libnvidia-ml.so.1"]),
    ];
    let (driver, libraries) = (Version::parse("550.1").unwrap(), libraries.map(library).into());
    Host { gpus: vec![Gpu::sample(1)], libraries, ..Host::new(Vendor::Nvidia, driver) }
}

fn plan(capabilities: &str, image: Image) -> Vec<Step> {
    let (request, host, config) = (&request(capabilities), &host(), &Config::default());
    let devices = [host.gpus[0].whole()];
    let inputs = Inputs::new(request, host, config, &devices);
    steps(&inputs, &Nodes::default(), Vec::new(), Vec::new(), image)
}

#[test]
fn capabilities_choose_the_libraries() {
    for (capabilities, expected) in [
        ("utility", "/lib/libnvidia-ml"),
        ("compute", "/lib/libcuda"),
        ("video", "/lib/libcuda /lib/libnvcuvid"),
        ("ngx", "/lib/libnvidia-ngx /lib/libnvidia-ml"),
        ("compute,compat32", "/lib/libcuda /ours/32/libcuda"),
    ] {
        let steps = plan(capabilities, Image::unknown("/lib", "/ours"));
        let mounted = steps.iter().filter_map(|step| step.path.to_str()?.strip_suffix(".so.550.1"));
        assert_eq!(Vec::from_iter(mounted).join(" "), expected, "{capabilities}");
        assert_eq!(steps[0], Step::new("/ours", Action::Tmpfs));
        assert_eq!(steps.last().unwrap().path, Path::new("/ours").join(SERVED));
    }
}

#[test]
fn capabilities_choose_the_nodes() {
    let gpu = Gpu::sample(1);
    let (control, own, uvm) =
        (|| Need::Control, || Need::Gpu(Minor(1)), |required| Need::Uvm { required });
    for (capabilities, expected) in [
        ("utility", vec![control(), own()]),
        ("compute", vec![control(), uvm(true), own()]),
        (
            "graphics",
            vec![control(), uvm(false), Need::Modeset, own(), Need::Drm(gpu.bus_id.unwrap())],
        ),
    ] {
        assert_eq!(
            needs(&request(capabilities).nvidia, &host(), &[gpu.whole()]),
            expected,
            "{capabilities}"
        );
    }
}

#[test]
fn the_images_libcuda_is_used_only_where_it_is_newer_and_fits() {
    for (capabilities, version, note, obstacle) in [
        ("compute", "570.1", None, None),
        ("compute", "535.1", None, Some("is not older")),
        ("compute", "570.1", Some(r#"{"driver":[535]}"#), Some("not made for")),
        ("compute", "570.1", Some(r#"{"device":[14]}"#), Some("GPU 1 (Tesla)")),
        ("utility", "570.1", None, Some("the capability compute")),
    ] {
        let (version, note) = (Version::parse(version).unwrap(), note.map(Vec::from));
        let compat = Compat { dir: "/compat".into(), version, note, entries: Vec::new() };
        let (request, host, config) = (&request(capabilities), &host(), &Config::default());
        let devices = [host.gpus[0].whole()];
        let inputs = Inputs::new(request, host, config, &devices);
        match (compat::obstacle_for(&inputs, &compat), obstacle) {
            (Some(found), Some(expected)) => assert!(found.contains(expected), "{found}"),
            (found, expected) => assert_eq!(found.as_deref(), expected),
        }
    }
}
