//! Comparing NVML's list of GPUs with the kernel's.
//!
//! NVML leaves out a card that failed to start, and one that the caller's cgroup does not allow,
//! and numbers the rest from 0. An index must mean the same GPU for everybody and at all times,
//! so the gaps are put back.

use super::listing::Listed;
use crate::gpu::{Fault, Gpu, MissingGpu, Vendor};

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
            Err(fault) => missing.push(MissingGpu::new(Vendor::Nvidia, index, fault)),
        }
    }
    if others.len() > missing.len() {
        let mut on_bus = Vec::from_iter(gpus.iter().filter_map(|gpu| gpu.bus_id));
        on_bus.extend(others.iter().map(|gpu| gpu.bus_id));
        let place = |bus_id| on_bus.iter().map(|other| u32::from(*other < bus_id)).sum();
        gpus.iter_mut().for_each(|gpu| gpu.index = gpu.bus_id.map_or(gpu.index, place));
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
    let fault = if listed.is_forbidden { Fault::Forbidden } else { fault };
    MissingGpu {
        uuid: listed.uuid,
        bus_id: Some(listed.bus_id),
        minor: listed.minor,
        ..MissingGpu::new(Vendor::Nvidia, index, fault)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::BusId;

    fn listed(bus: u32) -> Listed {
        let bus_id = BusId::parse(&format!("0000:{bus:02x}:00.0")).unwrap();
        Listed { bus_id, ..Listed::default() }
    }

    fn described(index: u32, bus: u32) -> Result<Gpu, Fault> {
        Ok(Gpu { bus_id: Some(listed(bus).bus_id), ..Gpu::sample(index) })
    }

    #[test]
    fn an_index_is_the_place_on_the_bus_whatever_nvml_leaves_out() {
        let (gpus, missing) = reconcile(vec![described(0, 1), described(1, 3)], vec![listed(2)]);
        assert_eq!(Vec::from_iter(gpus.iter().map(|gpu| gpu.index)), [0, 2]);
        assert_eq!((missing[0].index, &missing[0].fault), (1, &Fault::NotStarted));
    }

    #[test]
    fn a_gpu_that_nvml_counts_but_cannot_describe_gets_its_bus_id_from_the_kernel() {
        let lost = Fault::Lost("GPU is lost".into());
        let (gpus, missing) = reconcile(vec![Err(lost.clone()), described(1, 3)], vec![listed(2)]);
        assert_eq!((gpus[0].index, missing[0].index), (1, 0));
        assert_eq!((missing[0].bus_id, &missing[0].fault), (Some(listed(2).bus_id), &lost));
    }
}
