//! The numbers of a `rungpuctl run`'s GPUs, in a container that joins its lease and is passed them.

use super::Resolved;
use crate::gpu::Device;
use crate::text;

const VARIABLE: &str = "CUDA_VISIBLE_DEVICES";

impl Resolved {
    /// A container counts its GPUs from 0. If it has the host's numbers for those of its run in
    /// `CUDA_VISIBLE_DEVICES`, this is the entry that names the same GPUs in there.
    pub(super) fn renamed_list(&self) -> Option<String> {
        let gpus = self.host.present(self.run.as_ref()?.devices());
        let listed = text::items(self.start.container()?.env.filled(VARIABLE)?);
        let on_host = Vec::from_iter(gpus.iter().map(Device::to_string));
        let counts_from_zero = (0..).zip(&gpus).all(|(number, it)| it.gpu.index == number);
        let gets_all = self.selection.count.is_none_or(|count| count == gpus.len());
        let uuids = Device::uuid_list(&gpus);
        (listed == on_host && !counts_from_zero && gets_all).then(|| format!("{VARIABLE}={uuids}"))
    }
}
