//! Comparing NVML's list of GPUs with the kernel's.
//!
//! NVML leaves out a card that failed to start, and one that the caller's cgroup does not allow,
//! and numbers the rest from 0. An index must mean the same GPU for everybody and at all times,
//! so the gaps are put back.

use super::gpu::{Fault, Gpu, MissingGpu};
use super::kernel::Listed;

/// `answers` are NVML's, in its order. `others` are the GPUs that the kernel lists and NVML did not
/// describe, in the order of the PCI bus, which is also the order in which NVML counts.
pub fn reconcile(
    answers: Vec<Result<Gpu, Fault>>,
    others: Vec<Listed>,
) -> (Vec<Gpu>, Vec<MissingGpu>) {
    let (mut gpus, mut missing) = (Vec::new(), Vec::new());
    for (index, answer) in (0..).zip(answers) {
        match answer {
            Ok(gpu) => gpus.push(gpu),
            Err(fault) => {
                missing.push(MissingGpu { index, fault, uuid: None, bus_id: None, minor: None })
            }
        }
    }
    if others.len() > missing.len() {
        let mut on_bus = Vec::from_iter(gpus.iter().map(|gpu| gpu.bus_id));
        on_bus.extend(others.iter().map(|gpu| gpu.bus_id));
        let place = |bus_id| on_bus.iter().map(|other| u32::from(*other < bus_id)).sum();
        gpus.iter_mut().for_each(|gpu| gpu.index = place(gpu.bus_id));
        // Where NVML also failed for some, we cannot tell which of them it meant.
        let fault = missing.first().map_or(Fault::NotStarted, |gpu| gpu.fault.clone());
        let identify = |gpu: Listed| identified(place(gpu.bus_id), fault.clone(), gpu);
        missing = others.into_iter().map(identify).collect();
    } else if others.len() == missing.len() {
        let pairs = missing.into_iter().zip(others);
        missing = pairs.map(|(gpu, listed)| identified(gpu.index, gpu.fault, listed)).collect();
    }
    (gpus, missing)
}

fn identified(index: u32, fault: Fault, listed: Listed) -> MissingGpu {
    MissingGpu {
        index,
        fault: if listed.is_forbidden { Fault::Forbidden } else { fault },
        uuid: listed.uuid,
        bus_id: Some(listed.bus_id),
        minor: listed.minor,
    }
}
