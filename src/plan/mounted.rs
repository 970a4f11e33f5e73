//! Parts of a plan, for a container into which another's CDI spec has mounted the driver.

use std::path::{Path, PathBuf};

use super::{Action, Image, Step, compat, devices, libraries, loader};
use crate::driver::Library;
use crate::version::Version;

/// Each pair is a target and a link. A file that is in a link's place stays.
pub fn links(pairs: &[(&str, &str)]) -> Vec<Step> {
    pairs.iter().map(|(target, link)| Step::link(link, target, Path::new("")).optional()).collect()
}

/// `driver` is given if forward compatibility may be used.
pub fn loader(mounted: &[Library], driver: Option<&Version>, image: Image) -> Vec<Step> {
    let chosen = Vec::from_iter(mounted);
    let compat = image.compat.clone().filter(|compat| {
        driver.is_some_and(|driver| compat::obstacle(compat, driver, &[]).is_none())
    });
    let mut steps = vec![Step::new(&image.link_dir, Action::Tmpfs)];
    steps.extend(libraries::steps(&chosen, &image));
    steps.extend(loader::steps(&chosen, compat, image));
    steps
}

pub fn profile(minors: &[u32]) -> Vec<Step> {
    devices::profile(minors.iter().copied())
}

/// Every GPU stays in sight, as those specs have it.
pub fn proc_view(dir: Option<PathBuf>, module_files: &[(&str, String)]) -> Vec<Step> {
    let shown = ["gpus", "capabilities"];
    dir.map(|dir| devices::proc_view(&dir, module_files, &shown)).unwrap_or_default()
}
