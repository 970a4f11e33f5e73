//! What a GPU or a MIG device is doing, and has lately done.

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::Sampling;
use nvml_wrapper::enums::device::{SampleValue, UsedGpuMemory};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::{ProcessInfo, ProcessUtilizationSample};
use rungpu_linux::processes;

use super::optional;
use crate::gpu::{Computing, Usage};

pub fn read(device: &Device) -> Result<Usage, NvmlError> {
    let computing = match optional(device.running_compute_processes())? {
        None => optional(device.running_compute_processes_v2())?,
        known => known,
    };
    let drawing = match optional(device.running_graphics_processes())? {
        None => optional(device.running_graphics_processes_v2())?,
        known => known,
    };
    let is_unused =
        [&computing, &drawing].iter().all(|list| list.as_ref().is_some_and(Vec::is_empty));
    let is_persistent = optional(device.is_in_persistent_mode())?.unwrap_or(false);

    let mut percent = busiest_engine(device)?;
    let work = work_of_processes(device)?;
    let mut last_work = work.iter().map(|sample| sample.timestamp).max();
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
    let mut listed = computing.unwrap_or_default();
    if listed.iter().any(is_mps_server) {
        listed.retain(|process| !is_mps_server(process));
        let mut clients = optional(device.mps_running_compute_processes())?.unwrap_or_default();
        clients.retain(|client| listed.iter().all(|process| process.pid != client.pid));
        listed.extend(clients);
    }
    let describe = |process: &ProcessInfo| Computing {
        pid: process.pid,
        memory: match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some(bytes),
            UsedGpuMemory::Unavailable => None,
        },
        draws: drawing.iter().flatten().any(|other| other.pid == process.pid),
        has_worked: (!work.is_empty()).then(|| work.iter().any(|sample| sample.pid == process.pid)),
    };
    Ok(Usage {
        percent,
        last_work,
        memory: optional(device.memory_info())?.map(|memory| memory.used),
        processes: listed.iter().map(describe).collect(),
    })
}

fn is_mps_server(process: &ProcessInfo) -> bool {
    match std::fs::read_link(format!("/proc/{}/exe", process.pid)) {
        Ok(program) => program.ends_with("nvidia-cuda-mps-server"),
        // Only root may see another user's program. The kernel cuts a name at 15 letters.
        Err(_) => processes::name(process.pid) == "nvidia-cuda-mps",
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

/// The samples that are not zero, among those that the driver keeps for single processes.
fn work_of_processes(device: &Device) -> Result<Vec<ProcessUtilizationSample>, NvmlError> {
    let mut samples = optional(device.process_utilization_stats(None))?.unwrap_or_default();
    samples.retain(|it| {
        [it.sm_util, it.mem_util, it.enc_util, it.dec_util].iter().any(|percent| *percent > 0)
    });
    Ok(samples)
}
