//! What a GPU or a MIG device is doing, and has lately done.

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::Sampling;
use nvml_wrapper::enums::device::{SampleValue, UsedGpuMemory};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;

use super::optional;
use crate::gpu::Usage;

pub fn read(device: &Device) -> Result<Usage, NvmlError> {
    let computing = match optional(device.running_compute_processes())? {
        None => optional(device.running_compute_processes_v2())?,
        known => known,
    };
    let drawing = match optional(device.running_graphics_processes_count())? {
        None => optional(device.running_graphics_processes_count_v2())?,
        known => known,
    };
    let is_unused = computing.as_ref().is_some_and(Vec::is_empty) && drawing == Some(0);
    let is_persistent = optional(device.is_in_persistent_mode())?.unwrap_or(false);

    let mut percent = busiest_engine(device)?;
    let mut last_work = last_work_of_processes(device)?;
    if is_unused && !is_persistent {
        // It has started for our question, and its figures show it scrubbing its memory.
        percent = Some(0);
    } else {
        last_work = last_work.max(last_work_of_engines(device)?);
    }
    if is_unused {
        // A MIG device has no figure of its own.
        percent = percent.or(Some(0));
    }
    Ok(Usage {
        percent,
        last_work,
        memory: optional(device.memory_info())?.map(|memory| memory.used),
        processes: computing.iter().flatten().map(pid_and_bytes).collect(),
    })
}

fn pid_and_bytes(process: &ProcessInfo) -> (u32, Option<u64>) {
    match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => (process.pid, Some(bytes)),
        UsedGpuMemory::Unavailable => (process.pid, None),
    }
}

/// In percent of the last second at most.
fn busiest_engine(device: &Device) -> Result<Option<u32>, NvmlError> {
    let codecs = [optional(device.encoder_utilization())?, optional(device.decoder_utilization())?];
    let codecs = codecs.iter().flatten().map(|codec| codec.utilization).max().unwrap_or(0);
    Ok(optional(device.utilization_rates())?.map(|rates| rates.gpu.max(codecs)))
}

/// The time of the newest sample that is not zero, among all that the driver still has.
fn last_work_of_engines(device: &Device) -> Result<Option<u64>, NvmlError> {
    let mut newest = None;
    for engine in
        [Sampling::GpuUtilization, Sampling::EncoderUtilization, Sampling::DecoderUtilization]
    {
        for sample in optional(device.samples(engine, None))?.unwrap_or_default() {
            if matches!(sample.value, SampleValue::U32(1..)) {
                newest = newest.max(Some(sample.timestamp));
            }
        }
    }
    Ok(newest)
}

/// The same among the samples that it keeps for each process.
fn last_work_of_processes(device: &Device) -> Result<Option<u64>, NvmlError> {
    let mut newest = None;
    for sample in optional(device.process_utilization_stats(None))?.unwrap_or_default() {
        let percents = [sample.sm_util, sample.mem_util, sample.enc_util, sample.dec_util];
        if percents.iter().any(|percent| *percent > 0) {
            newest = newest.max(Some(sample.timestamp));
        }
    }
    Ok(newest)
}
