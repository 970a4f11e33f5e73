//! A board's GPUs: the one in its chip, and any card beside it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rungpu_linux::sys::child;

use super::listed::Listed;
use crate::config::Config;
use crate::driver::Library;
use crate::gpu::{Gpu, Minor, NodeList, Vendor};
use crate::makes::nvidia::cuda::Cuda;
use crate::makes::nvidia::deadline::Deadline;
use crate::makes::nvidia::libraries::{CUDA, path_of};
use crate::makes::nvidia::nodes::{self, Need};
use crate::makes::nvidia::nvml::{self, Report};

/// The node by which the chip's GPU is opened: on Orin, on earlier chips, and on Thor.
const MAIN_NODES: [&str; 3] = ["/dev/nvgpu/igpu0/ctrl", "/dev/nvhost-ctrl-gpu", "/dev/nvidia0"];
/// What CUDA needs with NVIDIA's module, which drives Thor and the cards. The lists lack some.
const MODULE_NODES: [&str; 3] = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"];
/// Thor's display, which a card moves there from `/dev/nvidia1`.
const MOVED_DISPLAY: &str = "/dev/nvidia2";

/// NVML came with JetPack 6, and libcuda knows the most of what it would say. If neither answers
/// there is still the chip's GPU, and a container may want the board only for its video engines.
pub fn describe(libraries: &[Library], deadline: Deadline) -> Report {
    let passed_over = |error: &anyhow::Error| log::debug!("going on without: {error:#}");
    let by_nvml = nvml::ask(libraries, nvml::describe_sparsely, deadline).inspect_err(passed_over);
    let by_nvml = by_nvml.ok().filter(|report| report.gpus.iter().any(Result::is_ok));
    let by_cuda = || ask_cuda(libraries, deadline).inspect_err(passed_over).ok();
    by_nvml.or_else(by_cuda).unwrap_or_else(|| {
        let gpu = Gpu {
            uuid: Gpu::UNKNOWN_UUID.into(),
            model: "Tegra".into(),
            ..Gpu::new(Vendor::Nvidia)
        };
        Report { can_cap_memory: false, driver: None, cuda: None, gpus: vec![Ok(gpu)] }
    })
}

fn ask_cuda(libraries: &[Library], deadline: Deadline) -> Result<Report> {
    let path = path_of(libraries, CUDA).context("libcuda is not listed")?;
    let answer = child::run_isolated(deadline.left(), || {
        let cuda = Cuda::load_from(path)?;
        Ok(Report {
            can_cap_memory: false,
            driver: None,
            cuda: Some(cuda.version()?),
            gpus: vec![Ok(cuda.first_gpu()?)],
        })
    });
    answer?.context("libcuda did not answer in time")
}

/// The lists do not say which node is whose. Each GPU gets all but those that are plainly another's.
pub fn share_out_nodes(
    gpus: &mut [Gpu],
    base: &Listed,
    extra: &Listed,
    config: &Config,
) -> Result<()> {
    let cards = Vec::from_iter(gpus.iter().filter(|gpu| is_card(gpu)).map(|gpu| gpu.minor));
    let is_a_cards =
        |path: &Path| cards.iter().any(|minor| path == Path::new(&Vendor::Nvidia.node(*minor)));
    for gpu in gpus {
        let mut others = base.nodes.clone();
        let main = if is_card(gpu) {
            others.retain(|path| Vendor::Nvidia.minor_of(path).is_none());
            Vendor::Nvidia.node(gpu.minor)
        } else {
            others.extend((!cards.is_empty()).then(|| MOVED_DISPLAY.into()));
            others.retain(|path| !is_a_cards(path));
            // Leases tell GPUs apart by their minors.
            gpu.minor = (0..).map(Minor).find(|minor| !cards.contains(minor)).unwrap_or_default();
            main_node(&others, config)?
        };
        if Vendor::Nvidia.minor_of(Path::new(&main)).is_some() {
            others.extend(MODULE_NODES.map(PathBuf::from));
        }
        gpu.nodes = Some(NodeList { main, others, extra: extra.nodes.clone() });
    }
    Ok(())
}

fn is_card(gpu: &Gpu) -> bool {
    gpu.bus_id.is_some() && !["(nvgpu)", "Thor"].iter().any(|chip| gpu.model.contains(chip))
}

fn main_node(listed: &[PathBuf], config: &Config) -> Result<String> {
    let needs = Vec::from_iter(listed.iter().cloned().map(Need::Matching));
    let found = nodes::preview(&needs, config)?.nodes;
    let paths = Vec::from_iter(found.iter().filter_map(|node| node.path.to_str()));
    let main = MAIN_NODES.into_iter().find(|main| paths.contains(main));
    let main = main.or_else(|| paths.into_iter().find(|path| path.contains("gpu")));
    main.map(String::from).with_context(|| {
        format!(
            "this Jetson has none of the GPU's device nodes that are listed in {}; look for nvgpu in \
             `dmesg`",
            config.csv_dir.display()
        )
    })
}
