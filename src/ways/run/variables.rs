//! The variables that show a program on the host its GPUs.

use rungpu_linux::devices;
use rungpu_runtime::driver::Host;
use rungpu_runtime::gpu::{Device, Gpu, Vendor};

/// A variable and its value. `None` takes it away.
pub type Variable = (&'static str, Option<String>);

/// Which GPUs the program's driver shows it.
#[derive(Clone, Copy, PartialEq)]
pub enum Sight {
    /// Those that we can open.
    Ours,
    /// Only its own, for as long as it stays in the job's cgroup.
    Confined {
        /// A process that leaves the cgroup keeps its variables, and would then count other GPUs
        /// from 0. So a confined job has numbers only if its user asks for them.
        wants_numbers: bool,
    },
    /// Only its own, and its scheduler has set the variables for exactly those.
    AsScheduled,
}

pub fn for_job(devices: &[Device], host: &Host, sight: Sight) -> Vec<Variable> {
    let mut variables = match (sight, host.vendor) {
        (Sight::AsScheduled, _) => Vec::new(),
        (_, Vendor::Nvidia) => for_cuda(devices, host, sight),
        (_, Vendor::Amd) => for_rocm(devices, sight),
    };
    variables.push(("RUNGPU_ASSIGNED", Some(Device::uuid_list(devices))));
    variables
}

fn for_cuda(devices: &[Device], host: &Host, sight: Sight) -> Vec<Variable> {
    // CUDA counts neither MIG devices nor the GPUs that they are parts of, and may count a lost GPU.
    let is_undivided = |gpu: &Gpu| gpu.migs.is_none();
    let numbers = match sight {
        Sight::Confined { wants_numbers: true }
            if devices.iter().all(|it| is_undivided(it.gpu)) =>
        {
            Some(from_zero(devices))
        }
        Sight::Ours if host.gpus.iter().all(is_undivided) && host.lost().next().is_none() => {
            places_among_open_gpus(devices, host)
        }
        _ => None,
    };
    vec![
        ("CUDA_VISIBLE_DEVICES", Some(numbers.unwrap_or_else(|| Device::uuid_list(devices)))),
        // CUDA would otherwise count the fastest GPU first.
        ("CUDA_DEVICE_ORDER", Some("PCI_BUS_ID".into())),
    ]
}

/// ROCm's lowest layer takes the first variable, and the others count among what that leaves. Ray
/// refuses the first without the second, and a third that differs from the second.
fn for_rocm(devices: &[Device], sight: Sight) -> Vec<Variable> {
    let names = Vec::from_iter(devices.iter().filter_map(|device| device.gpu.alias.as_deref()));
    // A GPU without an id of its own has a number, among all that root sees.
    let has_roots_numbers = sight != Sight::Ours && names.iter().any(|it| !it.starts_with("GPU-"));
    if has_roots_numbers && sight == (Sight::Confined { wants_numbers: false }) {
        log::warn!(
            "ROCm knows this job's GPUs only by numbers, which mean other GPUs to a program that \
             leaves the job's cgroup, such as a new pane of tmux; add --numbers if you accept that"
        );
    }
    let names = if has_roots_numbers { from_zero(devices) } else { names.join(",") };
    vec![
        ("ROCR_VISIBLE_DEVICES", Some(names)),
        ("HIP_VISIBLE_DEVICES", Some(from_zero(devices))),
        ("CUDA_VISIBLE_DEVICES", Some(from_zero(devices))),
        ("GPU_DEVICE_ORDINAL", None),
    ]
}

/// `None` if we cannot open one of the devices.
fn places_among_open_gpus(devices: &[Device], host: &Host) -> Option<String> {
    let mut open = Vec::from_iter(host.gpus.iter().filter(|gpu| devices::may_open(gpu.node())));
    open.sort_by_key(|gpu| (gpu.bus_id, gpu.index));
    let place = |device: &Device| open.iter().position(|gpu| gpu.uuid == device.gpu.uuid);
    let places = devices.iter().map(|device| Some(place(device)?.to_string()));
    Some(places.collect::<Option<Vec<_>>>()?.join(","))
}

fn from_zero(devices: &[Device]) -> String {
    Vec::from_iter((0..devices.len()).map(|number| number.to_string())).join(",")
}
