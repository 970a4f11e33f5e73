//! Jetson boards, whose system lists the driver's nodes, libraries and other files in CSV files.

mod csv;
mod gpus;
mod listed;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::deadline::Deadline;
use super::libraries::{CUDA, path_of};
use super::search::Search;
use super::unusable::Unusable;
use super::{files, missing, module, ordinary};
use crate::config::{Config, Platform};
use crate::driver::{DriverFile, Host};
use crate::gpu::Vendor;
use crate::version::Version;
use listed::Listed;

pub const RELEASE: &str = "/etc/nv_tegra_release";
/// The driver's own lists. Other packages put theirs beside them, for images that ask.
const BASE_LISTS: [&str; 3] = ["devices.csv", "drivers.csv", "l4t.csv"];

pub fn is_tegra() -> bool {
    let family = || fs::read_to_string("/sys/devices/soc0/family").unwrap_or_default();
    Path::new(RELEASE).exists() || family().to_ascii_lowercase().starts_with("tegra")
}

pub fn has_lists(config: &Config) -> bool {
    config.csv_dir.exists() && BASE_LISTS.iter().any(|name| config.csv_dir.join(name).exists())
}

pub fn no_lists(config: &Config) -> Unusable {
    let why = format!(
        "this host is a Jetson, but {} has none of the files that list its driver ({}); install \
         them with JetPack, or set csv-dir in rungpu's config",
        config.csv_dir.display(),
        BASE_LISTS.join(", ")
    );
    Unusable { why, command: "apt install --reinstall nvidia-l4t-init" }
}

pub fn discover(config: &Config, search: &Search, deadline: Deadline) -> Result<Host> {
    ensure!(has_lists(config), no_lists(config));
    let (base, others) = lists(config, search);
    let mut base = Listed::read(search, &base)?;
    if path_of(&base.libraries, CUDA).is_none() {
        // An IGX that is set up for a card has the ordinary driver in the place of the chip's.
        if let (Platform::Auto, Ok(driver)) = (config.platform, module::version(config)) {
            return ordinary::discover(config, &driver, search, deadline);
        }
        if base.libraries.is_empty() && base.files.is_empty() {
            bail!(
                "this Jetson has none of the driver's files that are listed in {}; install \
                 JetPack's driver, or set driver-root in rungpu's config",
                config.csv_dir.display()
            );
        }
    }
    let extra = base.more(search, &others)?;
    files::add_configured(config, search, &mut base.libraries, &mut base.files)?;

    // These nodes appear when the GPU's module is loaded, which may be after our first look.
    search.dir(Path::new("/dev/nvgpu"));
    let report = gpus::describe(&base.libraries, deadline);
    let (mut gpus, missing) = missing::reconcile(report.gpus, Vec::new());
    gpus::share_out_nodes(&mut gpus, &base, &extra, config)?;

    // Programs read this file to tell a Jetson from a server.
    let release = search.file(Path::new(RELEASE));
    base.files.retain(|file| file.name != Path::new(RELEASE));
    base.files.extend(release.map(|(_, real)| DriverFile::in_place(RELEASE, real)));
    let release = || parse_release(&String::from_utf8(search.read(RELEASE.as_ref(), 4096)?).ok()?);
    Ok(Host {
        cuda: report.cuda,
        root: config.driver_root.clone(),
        shares_nodes: true,
        can_cap_memory: false,
        lacks_compat: true,
        gpus,
        missing,
        libraries: base.libraries,
        files: base.files,
        extra_files: extra.files,
        ..Host::new(Vendor::Nvidia, report.driver.or_else(release).unwrap_or(Version::new(0, 0)))
    })
}

/// The driver's own lists, and the others.
fn lists(config: &Config, search: &Search) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let mut paths = search.list_outside(&config.csv_dir);
    paths.retain(|path| path.extension().is_some_and(|e| e.eq_ignore_ascii_case("csv")));
    paths.retain(|path| path.is_file());
    paths.into_iter().partition(|path| BASE_LISTS.iter().any(|name| path.ends_with(name)))
}

/// `# R35 (release), REVISION: 4.1, GCID: ...` is Jetson Linux 35.4.1.
fn parse_release(text: &str) -> Option<Version> {
    let major = text.strip_prefix("# R")?.split(' ').next()?;
    let revision = text.split_once("REVISION: ")?.1.split([',', '\n']).next()?;
    Version::parse(&format!("{major}.{revision}"))
}
