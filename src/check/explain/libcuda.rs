//! What `rungpuctl explain` says of libcuda.

use std::path::Path;

use anyhow::Result;
use rungpu_linux::elf::Abi;
use rungpu_runtime::container::Rootfs;
use rungpu_runtime::gpu::Device;
use rungpu_runtime::makes::nvidia::image;
use rungpu_runtime::makes::nvidia::plan::{Compat, compat};
use rungpu_runtime::plan::Inputs;
use rungpu_runtime::request::Capabilities;

use super::report::Libcuda;

/// Which one the loader takes, unless a program has an RPATH of its own.
pub fn loaded(inputs: &Inputs, rootfs: Option<&Rootfs>) -> Result<Libcuda> {
    let Inputs { options, host, devices, .. } = inputs;
    let (libdir, compat) = match rootfs {
        Some(rootfs) => {
            let cache_file = image::cache_file(rootfs)?;
            let image = image::read_image(rootfs, &cache_file, options.capabilities)?;
            (image.libdir(Abi::NATIVE), image.compat)
        }
        None => (image::USUAL_LIBDIR.into(), None),
    };
    let named = options.library_path.split([':', ';']).map(Path::new);
    let mut ahead = named.take_while(|dir| *dir != libdir);
    let has_one = |dir: &&Path| {
        rootfs.and_then(|rootfs| rootfs.tree.file(dir.join("libcuda.so.1")).ok()?).is_some()
    };
    let hosts = format!("the driver {}", host.driver);
    let (from, why) = if let Some(dir) = ahead.find(has_one).map(Path::display) {
        ("image", format!("LD_LIBRARY_PATH names {dir}, which comes before all that rungpu does"))
    } else if !options.capabilities.intersects(Capabilities::CUDA_OR_DRAWING) {
        ("none", "it takes the capability compute, video, graphics or display".into())
    } else if let Some(compat) = &compat {
        let its = format!("{} in {}", compat.version, compat.dir.display());
        let note = unknown_brand(devices, compat).unwrap_or_default();
        match compat::obstacle_for(inputs, compat) {
            None => ("compat", format!("{its} is newer than {hosts}, and works with it{note}")),
            Some(why) => ("host", format!("{hosts}; not {its}, since {why}")),
        }
    } else {
        ("host", hosts)
    };
    Ok(Libcuda { from, why })
}

fn unknown_brand(devices: &[Device], compat: &Compat) -> Option<String> {
    let gpu = devices.iter().map(|device| device.gpu).find(|gpu| !gpu.brand.is_known())?;
    let basis =
        if compat.note.is_some() { "the drivers in the library's note" } else { "its version" };
    Some(format!(
        "; rungpu does not know the brand of GPU {} (NVML's number {}), so it went by {basis}",
        gpu.index, gpu.brand.0
    ))
}
