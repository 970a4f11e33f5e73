//! Discovery where NVIDIA's kernel module drives the GPUs, as on all hosts but WSL2 and most Jetsons.

use std::path::Path;

use anyhow::{Result, ensure};
use rungpu_linux::user;

use super::deadline::Deadline;
use super::search::Search;
use super::{files, libraries, listing, missing, nvml, table};
use crate::config::Config;
use crate::driver::Host;
use crate::gpu::Vendor;
use crate::version::Version;

pub fn discover(
    config: &Config,
    driver: &Version,
    search: &Search,
    deadline: Deadline,
) -> Result<Host> {
    let mut libraries = libraries::find(search, driver, table::companions())?;
    let mut files = files::find(search, driver, &libraries, table::file_patterns());
    files::add_configured(config, search, &mut libraries, &mut files)?;
    let report = nvml::ask(&libraries, nvml::describe, deadline)?;
    let mut others = listing::bus_ids();
    // NVML passes over a GPU whose node it cannot make, which would look like a lost one.
    let lacks_nodes = user::is_rootless() && !Path::new("/dev/nvidiactl").exists();
    ensure!(
        !lacks_nodes || others.is_empty() || !report.gpus.is_empty(),
        "the device node /dev/nvidiactl is missing, and only root can make it; run `nvidia-modprobe \
         -c 255` on the host, or `rungpuctl warm` as root"
    );
    others.retain(|other| report.gpus.iter().flatten().all(|gpu| gpu.bus_id != Some(*other)));
    let others = listing::describe(&others, deadline.left());
    let (gpus, missing) = missing::reconcile(report.gpus, others);
    Ok(Host {
        cuda: report.cuda,
        can_cap_memory: report.can_cap_memory,
        root: config.driver_root.clone(),
        gpus,
        missing,
        libraries,
        files,
        ..Host::new(Vendor::Nvidia, driver.clone())
    })
}
